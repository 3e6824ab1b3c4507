"""`mlx-runner bench`: how fast a model runs here, and in how much memory."""

import json
import math
import random
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click
import psutil

import mlx_runner
from mlx_runner.cli import terminal
from mlx_runner.cli.flags import Settings
from mlx_runner.text.printable import printable
from mlx_runner.units import format_bytes

SAMPLE_SECONDS = 0.25
MOST_TRIES = 5
# Counting is a text that a model will go on with, and not end.
COUNTING = ", ".join(map(str, range(1, 200)))


def bench(
    source: str, settings: Settings, prompt_tokens: int, max_tokens: int, runs: int, as_json: bool
) -> None:
    with terminal.reporting(), peak_memory() as peak:
        started = time.perf_counter()
        with mlx_runner.load(source, **settings.load) as model:
            load_seconds, device = time.perf_counter() - started, model.device
            measure(model, min(prompt_tokens, 32), 2)  # Kernels are compiled at their first use.
            rates = [measure(model, prompt_tokens, max_tokens) for _ in range(runs)]
    prefill, decode = zip(*rates, strict=True)
    if as_json:
        figures = {
            "model": source,
            "device": device,
            "prompt_tokens": prompt_tokens,
            "load_seconds": load_seconds,
            "prefill_tokens_per_second": statistics.median(prefill),
            "decode_tokens_per_second": statistics.median(decode),
            "peak_memory_bytes": peak[0],
        }
        click.echo(json.dumps(figures))
        return
    click.echo(f"{printable(source)} on {device}, {prompt_tokens} prompt tokens, median of {runs}")
    click.echo(f"load     {load_seconds:8.1f} s")
    for name, values in (("prefill", prefill), ("decode", decode)):
        spread = f"{min(values):.1f} to {max(values):.1f}"
        click.echo(f"{name:8} {statistics.median(values):8.1f} tokens/s ({spread})")
    click.echo(f"memory   {format_bytes(peak[0]):>11} resident at its peak, both processes")


def measure(model: mlx_runner.Model, prompt_tokens: int, max_tokens: int) -> tuple[float, float]:
    """Tokens per second in prefill and in decoding."""
    counting = model.tokenize(COUNTING)
    text = counting * (prompt_tokens // len(counting) + 1)
    watchdog = mlx_runner.Watchdog(on_loop="ignore", thinking_budget=math.inf)
    for _ in range(MOST_TRIES):
        # A random opening keeps the prefix cache from helping.
        prompt = [*random.choices(counting, k=8), *text][:prompt_tokens]
        stream = model.complete(prompt, max_tokens=max_tokens, temperature=0, watchdog=watchdog)
        usage = stream.result().usage
        if usage.decode_seconds:
            prefill = (usage.prompt_tokens - usage.cached_tokens) / usage.prompt_seconds
            return prefill, (usage.generated_tokens - 1) / usage.decode_seconds
    raise click.ClickException("Each reply ended at its first token, so decoding cannot be timed.")


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    """The most that this process and its children held at once, in a list of one."""
    peak, done, this = [0], threading.Event(), psutil.Process()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            with suppress(psutil.Error):
                held = sum(process.memory_info().rss for process in [this, *this.children()])
                peak[0] = max(peak[0], held)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()
