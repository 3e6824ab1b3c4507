"""`mlx-runner bench`: how fast a model runs here, and in how much memory."""

from typing import Any

import click

from mlx_runner.checkpoints.catalog import default_model
from mlx_runner.cli import flags
from mlx_runner.cli.flags import Settings


@click.command()
@click.argument("model", required=False)
@click.option("--prompt-tokens", type=click.IntRange(1), default=512, show_default=True)
@click.option("--max-tokens", type=click.IntRange(2), default=64, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@flags.loading
def bench(
    model: str | None, prompt_tokens: int, max_tokens: int, runs: int, as_json: bool, **given: Any
) -> None:
    """Measure speed and memory on this machine."""
    from mlx_runner.cli.bench.run import bench

    bench(model or default_model(), Settings.of(given), prompt_tokens, max_tokens, runs, as_json)
