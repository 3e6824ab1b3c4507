"""The language model's tensors, from a checkpoint of either format."""

from mlx_runner.checkpoints import safetensors
from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.checkpoints.gguf import GgufCheckpoint
from mlx_runner.checkpoints.gguf import tensors as gguf
from mlx_runner.checkpoints.naming import canonical
from mlx_runner.checkpoints.tensor import Tensor


def canonical_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    config = checkpoint.config
    if isinstance(checkpoint, GgufCheckpoint):
        return gguf.read_tensors(checkpoint.placed, config)
    tensors = canonical(safetensors.read_tensors(checkpoint), config.family)
    if config.get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)
    return tensors
