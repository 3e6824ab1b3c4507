"""The figures of a chat: its status line, and `/stats`."""

from dataclasses import dataclass
from pathlib import PurePath

from rich.cells import cell_len

from mlx_runner.printable import printable
from mlx_runner.results import Usage


@dataclass(frozen=True)
class Status:
    source: str
    device: str
    used: int
    context: int
    tokens_per_second: float | None = None

    def line(self, width: int) -> str:
        """A narrow window loses the name and the device first, since they seldom change."""
        name = printable(PurePath(self.source).name or self.source)
        parts = [name, self.device, f"{self.used:,}/{self.context:,} tokens"]
        if self.tokens_per_second:
            parts.append(f"{self.tokens_per_second:.1f} tok/s")
        while cell_len(line := " · ".join(parts)) >= width and parts:
            del parts[0]
        return line


def speed(tokens: int, seconds: float) -> float | None:
    """The clock starts at the first token, so that one does not count."""
    return (tokens - 1) / seconds if tokens > 1 and seconds > 0 else None


def describe(usage: Usage) -> dict[str, str]:
    rate = speed(usage.generated_tokens, usage.decode_seconds)
    cached = f"{usage.cached_tokens:,} of them cached"
    reply = f"{usage.generated_tokens:,} tokens in {usage.decode_seconds:.2f} s"
    return {
        "Last prompt": f"{usage.prompt_tokens:,} tokens in {usage.prompt_seconds:.2f} s, {cached}",
        "Last reply": f"{reply}, {rate:.1f} tok/s" if rate else reply,
    }
