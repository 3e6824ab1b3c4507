"""`mlx-runner chat`: a conversation in the terminal. Start reading at `loop`."""

from mlx_runner.cli.chat.loop import chat

__all__ = ["chat"]
