"""How many of a real model's loops `on_loop="recover"` brings to a natural end.

It asks again the prompts on which SmolLM2 looped in the corpus.

python benchmarks/loop_recovery.py [MODEL]
"""

import json
import logging
import sys
from collections import Counter
from pathlib import Path

import mlx_runner

CORPUS = Path(__file__).parents[1] / "tests" / "watchdog" / "loop_samples" / "corpus.jsonl"
MAX_TOKENS = 1500


def main(name: str = "smollm2:135m") -> None:
    logging.disable()
    samples = map(json.loads, CORPUS.read_text("utf-8").splitlines())
    looped = [s for s in samples if s["label"] == "loop" and "135M" in s["source"]]
    prompts = sorted({sample["prompt"] for sample in looped})
    with mlx_runner.load(name) as model:
        streams = [model.chat(prompt, temperature=0, max_tokens=MAX_TOKENS) for prompt in prompts]
        replies = [stream.result() for stream in streams]

    steered = [reply for reply in replies if reply.incidents]
    for reply in steered:
        positions = [incident.position for incident in reply.incidents]
        print(f"{reply.finish_reason:7} {len(reply.tokens):5} {positions} {reply.text[-90:]!r}")
    endings = Counter(reply.finish_reason for reply in steered)
    print(f"{len(steered)} of {len(prompts)} replies looped. They ended with: {dict(endings)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
