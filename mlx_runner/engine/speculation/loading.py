"""Loading a drafter beside a model, within the same memory limit."""

from collections.abc import Callable
from contextlib import suppress

from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.checkpoints.reading import canonical_tensors, head_tensors
from mlx_runner.engine.loading import activation_type, resident_bytes
from mlx_runner.engine.memory import MemoryPlan
from mlx_runner.engine.speculation.drafters import Drafter, DraftHead, DraftModel
from mlx_runner.errors import LoadError
from mlx_runner.kernels import kernels_for
from mlx_runner.models import MODELS
from mlx_runner.models.decoder import Decoder
from mlx_runner.models.qwen3_5_head import PredictionHead
from mlx_runner.models.state import Layout
from mlx_runner.models.weights import Weights
from mlx_runner.protocol import Load
from mlx_runner.units import format_bytes

# A head is loaded unasked, so it must leave ample room: for four sequences of this many tokens.
AMPLE_TOKENS = 8192


def load_drafter(
    order: Load, model: Decoder, memory: MemoryPlan, device: str, heartbeat: Callable[[], None]
) -> tuple[Drafter | None, MemoryPlan]:
    """The drafter, if there is one, and the plan that makes room for it."""
    drafter: Drafter | None = None
    if isinstance(order.speculate, Checkpoint):
        drafter, nbytes = _draft_model(order.speculate, model, memory, device, heartbeat)
    elif order.speculate:
        with suppress(LoadError):  # The model is whole without its head.
            drafter, nbytes = _head(order.checkpoint, model, memory, device, heartbeat)
    if drafter is None:
        return None, memory
    model.layout.add_drafter(drafter.layout)
    weights, vocab_size = memory.weights + nbytes, model.vocab_size
    try:
        memory = MemoryPlan.divide(memory.limit, weights, model.layout, vocab_size, order.context)
    except LoadError:
        raise _no_room(nbytes, memory) from None
    model.kernels.limit_buffer_cache(memory.buffer_cache)
    return drafter, memory


def _no_room(nbytes: int, memory: MemoryPlan) -> LoadError:
    return LoadError(
        f"The draft model is too large for memory: it takes {format_bytes(nbytes)} beside the "
        f"model's {format_bytes(memory.weights)}, and the limit of {format_bytes(memory.limit)} "
        "must also hold their state. Use a smaller draft model or none, or raise memory_limit."
    )


def _draft_model(
    draft: Checkpoint,
    model: Decoder,
    memory: MemoryPlan,
    device: str,
    heartbeat: Callable[[], None],
) -> tuple[Drafter, int]:
    tensors = canonical_tensors(draft)
    nbytes = resident_bytes(tensors, device)
    if memory.weights + nbytes >= memory.limit:
        raise _no_room(nbytes, memory)
    kernels = kernels_for(device, activation_type(tensors), on_compile=heartbeat)
    weights = Weights(tensors, Layout(kernels), on_take=lambda name: heartbeat())
    try:
        small = MODELS[draft.config.family](draft.config, weights)
    except LoadError as error:
        raise LoadError(f"Cannot load the draft model. {error}") from None
    return DraftModel(small, model.vocab_size), nbytes


def _head(
    checkpoint: Checkpoint,
    model: Decoder,
    memory: MemoryPlan,
    device: str,
    heartbeat: Callable[[], None],
) -> tuple[Drafter | None, int]:
    tensors = head_tensors(checkpoint)
    nbytes = resident_bytes(tensors, device)
    ample = 4 * memory.sequence_bytes(min(memory.context, AMPLE_TOKENS))
    if not tensors or nbytes + ample > memory.state:
        return None, 0
    weights = Weights(tensors, Layout(model.kernels), on_take=lambda name: heartbeat())
    head = PredictionHead(checkpoint.config, weights / "mtp")
    model.keep_hidden_states()
    return DraftHead(head, model), nbytes
