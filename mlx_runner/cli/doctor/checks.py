"""The checks themselves. They use small random models, so nothing is downloaded."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

import mlx_runner
from mlx_runner.synthetic import SMALL, write_random_model


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


# name -> (type, bits, the mean difference in log-probability that rounding explains)
VARIANTS = {
    "float32": ("float32", 0, 1e-3),
    "bfloat16": ("bfloat16", 0, 0.1),
    "float16": ("float16", 0, 0.02),
    "4-bit": ("bfloat16", 4, 0.1),
}
PROMPTS = [list(range(10, 34)), [40, 41]]  # They run as one batch.
EVERY_TOKEN = 1_000_000
DRILL_TOKENS = 50  # That are read after the recovery.


def compare_all(scratch: Path, device: str) -> Iterator[Check]:
    cases = [(family, variant) for variant in VARIANTS for family in SMALL]
    # Two at once, since much of the time goes to starting workers.
    threads = ThreadPoolExecutor(2)
    try:
        yield from threads.map(lambda case: _compare(scratch, device, *case), cases)
    finally:
        threads.shutdown(cancel_futures=True)


def _compare(scratch: Path, device: str, family: str, variant: str) -> Check:
    name, (dtype, bits, tolerance) = f"{family} {variant}", VARIANTS[variant]
    config = SMALL[family]
    # Rounding would change a router's choice, so every expert is chosen.
    if dtype != "float32" and "num_experts" in config:
        visits = [key for key in config if key.startswith("num_experts_per")]
        config = config | dict.fromkeys(visits, config["num_experts"])
    folder = write_random_model(scratch / name, config, dtype, bits)
    try:
        pairs = zip(_replies(folder, device), _replies(folder, "cpu"), strict=True)
    except mlx_runner.Error as error:
        return Check(name, False, str(error))
    difference = statistics.fmean(gap for pair in pairs for gap in _differences(*pair))
    detail = f"{device} is {difference:.1e} from cpu; {tolerance:.0e} is allowed"
    return Check(name, difference <= tolerance, detail)


def _replies(folder: Path, device: Any) -> list[mlx_runner.Reply]:
    with mlx_runner.load(folder, device=device, fallback=False) as model:
        # At this heat the seed decides, and not the rounding, so both devices take one path.
        streams = [
            model.complete(prompt, max_tokens=6, temperature=100, seed=0, logprobs=EVERY_TOKEN)
            for prompt in PROMPTS
        ]
        replies = [stream.result() for stream in streams]
    if incidents := [incident for reply in replies for incident in reply.incidents]:
        raise mlx_runner.Error(incidents[0].message)
    return replies


def _differences(ours: mlx_runner.Reply, theirs: mlx_runner.Reply) -> Iterator[float]:
    steps = zip(ours.logprobs or (), theirs.logprobs or (), strict=False)
    for step, (found, wanted) in enumerate(steps):
        if ours.tokens[:step] == theirs.tokens[:step]:
            yield from (abs(found[token] - wanted[token]) for token in wanted)


def drill_stalls(scratch: Path, device: Any) -> Check:
    """Freeze our own worker twice in one reply. It should restart, then fall back."""
    name = "stall and recovery"
    folder = write_random_model(scratch / "drill", SMALL["llama"], "float32")
    watchdog = mlx_runner.Watchdog(stall_timeout=2, on_loop="ignore")
    try:
        with mlx_runner.load(folder, device=device, watchdog=watchdog) as model:
            model.complete(PROMPTS[0], max_tokens=DRILL_TOKENS).result()  # Metal compiles.
            # With no limit, so that a fast GPU cannot finish before it is frozen.
            stream = model.complete(PROMPTS[0], temperature=0)
            for _ in range(2):
                next((chunk for chunk in stream if chunk.tokens), None)
                for worker in psutil.Process().children():
                    worker.suspend()
                next((chunk for chunk in stream if chunk.incident), None)
            list(islice(stream, DRILL_TOKENS))
            stream.close()
            reply = stream.result()
            length = len(reply.tokens)
            undisturbed = model.complete(PROMPTS[0], temperature=0, max_tokens=length).result()
    except mlx_runner.Error as error:
        return Check(name, False, str(error))
    actions = [incident.action for incident in reply.incidents]
    is_same = reply.tokens == undisturbed.tokens
    detail = f"frozen twice on {device}: {' then '.join(actions) or 'not noticed'}; "
    detail += "the reply is unchanged" if is_same else "the reply changed"
    return Check(name, is_same and actions == ["restarted", "fell_back"], detail)
