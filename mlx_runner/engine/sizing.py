"""The memory that a model would need, by the arithmetic of a real load but with no weights read.

Models are MLX modules, so `show` runs this as a process: a `Load` comes in, and JSON goes out.
"""

import json
import pickle
import sys
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast

from mlx_runner.checkpoints.reading import canonical_tensors
from mlx_runner.engine import loading
from mlx_runner.engine.memory import MemoryPlan
from mlx_runner.errors import LoadError
from mlx_runner.kernels import Kernels, kernels_for
from mlx_runner.models import MODELS
from mlx_runner.models.state import Layout
from mlx_runner.models.weights import Weights
from mlx_runner.protocol import Load

AMPLE_BYTES = 1 << 60


class Weightless:
    """A kernel set that drops the weights that it is given."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.array = self.experts = lambda *tensors: None
        self.linear = lambda parts: SimpleNamespace(rows=lambda indices: None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)


def estimate(order: Load) -> dict[str, Any]:
    device, config = loading.choose_device(order.device), order.checkpoint.config
    tensors = canonical_tensors(order.checkpoint)
    tensors = {name: replace(tensor, row_order=None) for name, tensor in tensors.items()}
    layout = Layout(
        cast(Kernels, Weightless(kernels_for(device, loading.activation_type(tensors))))
    )
    model = MODELS[config.family](config, Weights(tensors, layout))
    weights = loading.resident_bytes(tensors, device)
    limit = order.memory_limit or loading.default_limit(device)

    def plan(limit: int) -> MemoryPlan:
        return MemoryPlan.divide(limit, weights, layout, model.vocab_size, order.context)

    try:
        longest = plan(limit).longest_sequence if weights < limit else 0
    except LoadError:
        longest = 0
    # Scratch shrinks to fit, so what the whole context needs is the least limit that holds it.
    low, high = weights, AMPLE_BYTES
    while low + 1 < high:
        middle = (low + high) // 2
        try:
            fits = (tried := plan(middle)).sequence_bytes(order.context) <= tried.state
        except LoadError:
            fits = False
        low, high = (low, middle) if fits else (middle, high)
    figures = {"weights": weights, "needed": high, "limit": limit, "longest_context": longest}
    return {"device": device, "fits": longest >= order.context} | figures


if __name__ == "__main__":
    try:
        print(json.dumps(estimate(pickle.load(sys.stdin.buffer))))
    except LoadError as error:
        print(json.dumps({"error": str(error)}))
