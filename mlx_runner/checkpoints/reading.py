"""A model's tensors, from a checkpoint of either format."""

from mlx_runner.checkpoints import glm, safetensors, towers
from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.checkpoints.gguf import GgufCheckpoint
from mlx_runner.checkpoints.gguf import tensors as gguf
from mlx_runner.checkpoints.naming import canonical
from mlx_runner.checkpoints.tensor import Tensor


def canonical_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The language model's."""
    config = checkpoint.config
    if isinstance(checkpoint, GgufCheckpoint):
        return gguf.read_tensors(checkpoint.placed, config)
    tensors = canonical(safetensors.read_tensors(checkpoint), config.family)
    if config.get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)
    return glm.as_llama_has_them(tensors, config) if config.family == "glm_ocr" else tensors


def head_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Those of Qwen3.5's head for multi-token prediction, if it has one."""
    if checkpoint.config.family != "qwen3_5":
        return {}
    if isinstance(checkpoint, GgufCheckpoint):
        return gguf.read_tensors(checkpoint.head, checkpoint.config)
    return canonical(safetensors.read_tensors(checkpoint), "qwen3_5", head=True)


def tower_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The vision tower's, if there is one. They are mapped, and not yet read."""
    if isinstance(checkpoint, GgufCheckpoint):
        return towers.renamed(gguf.views(checkpoint.tower))
    if not checkpoint.config.get("vision_config"):
        return {}
    return towers.renamed(safetensors.read_tensors(checkpoint))
