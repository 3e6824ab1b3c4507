"""Markdown for a text that is still being written."""

from mlx_runner.cli.chat.markdown.stream import MarkdownStream

__all__ = ["MarkdownStream"]
