"""What the chat itself refuses."""

import difflib
from collections.abc import Collection

import mlx_runner


class ChatError(mlx_runner.Error):
    """A command could not be carried out, and nothing has changed."""


def suggestion(word: str, known: Collection[str], otherwise: str) -> str:
    near = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {near[0]}?" if near else otherwise
