"""The experiments. In each, two sides take turns on the same prompts."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import mlx_runner
from mlx_runner.cli.bench.child import Unmeasurable
from mlx_runner.cli.bench.prompts import PROSE, REWRITE, Counting
from mlx_runner.cli.bench.report import RATE, Row
from mlx_runner.cli.bench.sides import LENIENT, Command, Ours, Side, Timing

Figure = TypeVar("Figure")

STREAMS = 8
MOST_TRIES = 5
# So many times `max_tokens`: these replies need the length to be typical of their kind.
REWRITE_LENGTH, PROSE_LENGTH = 4, 2


def take_turns(runs: int, *sides: Callable[[int], Figure]) -> list[list[Figure]]:
    """Each side's `side(run)` for every run. Who goes first alternates, which cancels a drift."""
    figures: list[list[Figure]] = [[] for _ in sides]
    for run in range(runs):
        for index in range(len(sides))[:: -1 if run % 2 else 1]:
            figures[index].append(sides[index](run))
    return figures


def time_sides(
    sides: Sequence[Side], counting: Counting, prompt_tokens: int, max_tokens: int, runs: int
) -> list[list[Timing]]:
    def timed(side: Side, run: int) -> Timing:
        for prompt in prompts[run]:
            if (timing := side.time(prompt, max_tokens)).has_decoded:
                return timing
        raise Unmeasurable(f"{side.name} ended every reply at once, so decoding cannot be timed.")

    prompts = [[counting.prompt(prompt_tokens) for _ in range(MOST_TRIES)] for _ in range(runs)]
    return take_turns(runs, *(partial(timed, side) for side in sides))


def streams(ours: Ours, prompts: Sequence[str], max_tokens: int, runs: int) -> Row:
    def total_rate(count: int, run: int) -> float:
        started = [(time.monotonic(), ours.start(p, max_tokens)) for p in prompts[:count]]
        timings = [(submitted, Timing.of(stream.result())) for submitted, stream in started]
        first = min(submitted + t.prompt_seconds for submitted, t in timings)
        last = max(submitted + t.prompt_seconds + t.decode_seconds for submitted, t in timings)
        if not all(t.has_decoded for _, t in timings):
            raise Unmeasurable("A reply ended at its first token, so decoding cannot be timed.")
        return sum(t.reply_tokens - 1 for _, t in timings) / (last - first)

    # Only decoding is timed. With the prompts read beforehand, all the streams start together.
    for stream in [ours.start(prompt, 2) for prompt in prompts]:
        stream.result()
    many, one = take_turns(runs, partial(total_rate, len(prompts)), partial(total_rate, 1))
    return Row(f"{len(prompts)} streams in total", RATE, many, "one stream", one)


def speculation(
    speculating: mlx_runner.Model, plain: mlx_runner.Model, max_tokens: int, runs: int
) -> list[Row]:
    def row(name: str, prompts: Sequence[str], tokens: int, temperature: float) -> Row:
        def rate(model: mlx_runner.Model, run: int) -> float:
            stream = model.chat(
                prompts[run % len(prompts)],
                max_tokens=tokens,
                temperature=temperature,
                seed=run,
                think=False,
                watchdog=LENIENT,
            )
            return Timing.of(stream.result()).decode

        on, off = take_turns(runs, partial(rate, speculating), partial(rate, plain))
        return Row(name, RATE, on, "no speculation", off)

    speculating.chat(REWRITE, max_tokens=max_tokens, temperature=0, think=False).result()  # Warm.
    return [
        row("rewriting code", [REWRITE], REWRITE_LENGTH * max_tokens, temperature=0),
        # Greedy prose may fall into a loop, which would flatter speculation.
        row("prose", PROSE, PROSE_LENGTH * max_tokens, temperature=0.7),
    ]


def startup(commands: Sequence[Command], runs: int) -> Row:
    """Our command, and perhaps a peer's."""

    def seconds(command: Command, run: int) -> float:
        return command.seconds_to_first_token()

    ours, *theirs = take_turns(runs, *(partial(seconds, command) for command in commands))
    beside = (commands[1].name, theirs[0]) if theirs else (None, ())
    return Row("command to first token", "s", ours, *beside)
