"""Print how far the peers are from expected.npz, as a basis for the tests' tolerances."""

import numpy as np
import torch
from common import CHECKPOINTS, FLOAT32
from peers import MlxLm, Transformers


def distance(actual, expected):
    error = np.abs(actual - expected)
    return f"{error.max():.2g} / {error.mean():.2g}"


def row(name):
    expected = np.load(CHECKPOINTS / name / "expected.npz")
    tokens, positions, logprobs = expected["tokens"], expected["positions"], expected["logprobs"]
    peers = [MlxLm(name), Transformers(name, torch.bfloat16), Transformers(name, torch.float16)]
    cells = [distance(peer.run(tokens)[0][positions], logprobs) for peer in peers]
    # How much distant context counts: the last nine rows, after the first half is replaced.
    altered = np.concatenate([tokens[500:1000], tokens[500:]])
    cells.append(distance(Transformers(name).run(altered)[0][-9:], logprobs[-9:]))
    return f"| `{name}` | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Checkpoint | mlx-lm, float32 | bfloat16 | float16 | First 500 tokens replaced |")
    print("| --- | --- | --- | --- | --- |")
    for name in FLOAT32:
        print(row(name), flush=True)
