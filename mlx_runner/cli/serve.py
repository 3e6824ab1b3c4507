"""`mlx-runner serve`."""

from typing import Any

import click

from mlx_runner.cli import flags
from mlx_runner.cli.flags import Settings


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=11435,
    show_default=True,
    help="0 takes any that is free.",
)
@click.option(
    "--api-key",
    envvar="MLX_RUNNER_API_KEY",
    show_envvar=True,
    help="Require this bearer token.",
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    help="Also answer web pages from here, such as https://example.com. May be repeated.",
)
@flags.watching
@flags.loading
def serve(
    models: tuple[str, ...],
    host: str,
    port: int,
    api_key: str | None,
    origins: tuple[str, ...],
    **given: Any,
) -> None:
    """Answer Ollama's and OpenAI's clients.

    A request may name any MODEL given here, or any model that is installed.
    """
    import logging

    from mlx_runner.cli import terminal
    from mlx_runner.server.listening import serve

    if api_key == "":
        raise click.UsageError("--api-key is empty.")
    with terminal.reporting():
        logging.getLogger("mlx_runner").setLevel(logging.INFO)  # No progress bar for each prompt.
        serve(models, Settings.of(given).load, host, port, api_key, origins)
