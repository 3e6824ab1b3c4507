"""The `mlx-runner` command. It generates through the public API only."""

from mlx_runner.cli.commands import main

__all__ = ["main"]
