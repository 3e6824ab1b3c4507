"""A prompt as the worker gets it."""

from dataclasses import dataclass

from mlx_runner.text.streaming import Thinking


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    stable: int  # How many of them the conversation's next prompt will start with too.
    is_chat: bool = False
    thinking: Thinking = Thinking.NEVER
