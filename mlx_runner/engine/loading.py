"""From a checkpoint to a model on a device, within a memory limit."""

import time
from collections.abc import Callable

import psutil

from mlx_runner.checkpoints.reading import canonical_tensors
from mlx_runner.checkpoints.tensor import Tensor
from mlx_runner.engine.memory import MemoryPlan, too_large
from mlx_runner.errors import LoadError
from mlx_runner.kernels import kernels_for, mlx_ops, weight_bytes
from mlx_runner.models import MODELS
from mlx_runner.models.decoder import Decoder
from mlx_runner.models.state import Layout, State
from mlx_runner.models.weights import Weights
from mlx_runner.protocol import Event, Load, Preparing

SHARE_OF_MACHINE = 0.8  # The rest is for the system and for the caller.


def load_model(
    order: Load, send: Callable[[Event], None] = lambda event: None
) -> tuple[Decoder, MemoryPlan, str]:
    device = choose_device(order.device)
    heartbeat = Preparing(device)
    send(heartbeat)
    config = order.checkpoint.config
    tensors = canonical_tensors(order.checkpoint)

    nbytes = resident_bytes(tensors, device)
    limit = order.memory_limit or default_limit(device)
    if nbytes >= limit:
        raise too_large(nbytes, 0, limit)

    kernels = kernels_for(device, activation_type(tensors), on_compile=lambda: send(heartbeat))
    kernels.keep_resident(limit)
    kernels.limit_buffer_cache(0)
    weights = Weights(tensors, Layout(kernels), on_take=lambda name: send(heartbeat))
    model = MODELS[config.family](config, weights)
    memory = MemoryPlan.divide(limit, nbytes, model.layout, model.vocab_size, order.context)
    kernels.limit_buffer_cache(memory.buffer_cache)
    return model, memory, device


def warm_up(model: Decoder) -> float:
    """Prove that the device computes. Returns the time of a step that had nothing to compile."""
    kernels, state = model.kernels, State(model.layout)
    state.reserve(2)
    for _ in range(2):
        started = time.monotonic()
        kernels.wait(model(kernels.xp.array([0]), [(state, 1)], [0]))
    return time.monotonic() - started


def choose_device(wanted: str) -> str:
    if wanted == "auto":
        return "gpu" if mlx_ops.has_metal() else "cpu"
    if wanted == "gpu" and not mlx_ops.has_metal():
        raise LoadError("The device gpu needs Metal, which this machine lacks. Use cpu or auto.")
    return wanted


def default_limit(device: str) -> int:
    if device == "gpu":
        return mlx_ops.recommended_working_set()
    return int(psutil.virtual_memory().total * SHARE_OF_MACHINE)


def resident_bytes(tensors: dict[str, Tensor], device: str) -> int:
    return sum(weight_bytes(tensor, device) for tensor in tensors.values())


def activation_type(tensors: dict[str, Tensor]) -> str:
    if any(tensor.encoding.blocks for tensor in tensors.values()):
        return "float16"  # That of their scales, whatever type the embedding has been left in.
    embedding = tensors.get("embed_tokens.weight")
    return embedding.encoding.dtype if embedding else "float32"
