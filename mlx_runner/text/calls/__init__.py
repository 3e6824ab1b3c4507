"""How each family of models writes a call to a tool."""

from mlx_runner.text.calls.format import CallFormat
from mlx_runner.text.calls.kimi import KimiCalls
from mlx_runner.text.calls.llama import LlamaCalls
from mlx_runner.text.calls.qwen import QwenCalls

FORMATS: tuple[CallFormat, ...] = (QwenCalls(), KimiCalls(), LlamaCalls())

# Replies hide special tokens. These must show, for a call to be read.
MARKERS = frozenset(marker.encode() for format in FORMATS for marker in format.markers)


def format_of(template: str) -> CallFormat | None:
    """The template decides, and not the architecture: it is what the model was trained on."""
    return next((f for f in FORMATS if all(sign in template for sign in f.signs)), None)
