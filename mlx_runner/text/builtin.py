"""Our own chat templates, for a GGUF that has none in Jinja."""

import re
from collections.abc import Container
from importlib.resources import files

from mlx_runner.checkpoints.config import Config

FAMILY_FORMATS = {"qwen3_5": "qwen3_5", "kimi_linear": "kimi", "glm_ocr": "glm_ocr"}
# Llamas come in several formats. A mark of each, in a Go template or among the control tokens.
# Tuned models keep the tokens of their base, so the newest marks come first.
LLAMA_MARKS = {"<|im_start|>": "chatml", "<|start_header_id|>": "llama3", "[INST]": "llama2"}
BARE_PROMPT = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*")  # Ollama's way to have none.
WIDEST_QUIET_QWEN = 2048


def template_source(name: str) -> str:
    return files(__package__).joinpath("templates", f"{name}.jinja").read_text("utf-8").rstrip()


def builtin_template(
    family: str, go_template: str, controls: Container[str], is_sentencepiece: bool
) -> str:
    """It is empty if the format is none that we know. A guess would only make the answers worse."""
    if family in FAMILY_FORMATS:
        return template_source(FAMILY_FORMATS[family])
    has_go_template = not BARE_PROMPT.fullmatch(go_template)
    for mark, name in LLAMA_MARKS.items():
        if mark in (go_template if has_go_template else controls):
            return template_source(name)
    return template_source("llama2") if is_sentencepiece and not has_go_template else ""


def thinks_by_default(config: Config) -> bool:
    """Qwen3.5 does, but for the 0.8B and the 2B."""
    return bool(config.get("num_experts")) or config.size("hidden_size") > WIDEST_QUIET_QWEN
