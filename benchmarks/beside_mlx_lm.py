"""Prefill and decode rates beside mlx-lm's: the same file and prompts, taking turns.

python benchmarks/beside_mlx_lm.py --peer PYTHON_WITH_MLX_LM [MODEL]
"""

import argparse
import json
import random
import statistics
import subprocess

from sizes import source_of

import mlx_runner
from mlx_runner.checkpoints.locate import locate

PEER = """
import json, pathlib, sys, time
import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

model, _ = load_model(pathlib.Path(sys.argv[1]))
list(generate_step(mx.array([1]), model, max_tokens=1))
print(flush=True)
for line in sys.stdin:
    prompt, count = json.loads(line)
    times = [time.perf_counter()]
    for _ in generate_step(mx.array(prompt), model, max_tokens=count):
        times.append(time.perf_counter())
    mx.synchronize()
    rates = len(prompt) / (times[1] - times[0]), (count - 1) / (times[-1] - times[1])
    print(json.dumps(rates), flush=True)
"""


def our_rates(model: mlx_runner.Model, prompt: list[int], count: int) -> tuple[float, float]:
    usage = model.complete(prompt, max_tokens=count, temperature=0).result().usage
    assert (usage.cached_tokens, usage.generated_tokens) == (0, count)
    return len(prompt) / usage.prompt_seconds, (count - 1) / usage.decode_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2:360m")
    parser.add_argument("--peer", required=True, help="a Python that has mlx-lm")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--reply-tokens", type=int, default=12)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()

    folder, count = locate(source_of(arguments.model)).path, arguments.reply_tokens
    command = [arguments.peer, "-c", PEER, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ours, theirs = [], []
    with subprocess.Popen(command, **pipes) as peer, mlx_runner.load(folder, device="cpu") as model:
        peer.stdout.readline()
        text = model.tokenize(", ".join(map(str, range(arguments.prompt_tokens))))
        firsts = random.Random(0).sample(
            range(100, 250), arguments.runs + 1
        )  # No prefix is shared.
        warm_up, *prompts = ([first, *text][: arguments.prompt_tokens] for first in firsts)
        our_rates(model, warm_up, 2)
        for prompt in prompts:
            ours.append(our_rates(model, prompt, count))
            print(json.dumps([prompt, count]), file=peer.stdin, flush=True)
            theirs.append(json.loads(peer.stdout.readline()))

    print(
        f"{arguments.model}, {arguments.prompt_tokens} + {count} tokens; tokens/s, median (range)"
    )
    for index, phase in enumerate(("prefill", "decode")):
        rates = [[run[index] for run in side] for side in (ours, theirs)]
        cells = [f"{statistics.median(r):.2f} ({min(r):.2f} to {max(r):.2f})" for r in rates]
        ratio = statistics.median(rates[0]) / statistics.median(rates[1])
        print(f"{phase:8} mlx-runner {cells[0]}   mlx-lm {cells[1]}   {ratio:.1f} times")


if __name__ == "__main__":
    main()
