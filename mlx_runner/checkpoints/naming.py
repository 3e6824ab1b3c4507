"""One naming and one form for the tensors of every published layout.

Names follow the original checkpoints, without their prefixes: `layers.0.mlp.up_proj.weight`.
Each expert is a tensor of its own, and norm weights are plain factors.
"""

import re
from collections.abc import Iterator

from mlx_runner.checkpoints import towers
from mlx_runner.checkpoints.tensor import Tensor

HEAD = "mtp."  # The prefix of the head for multi-token prediction.

RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^(model\.|language_model\.)+", ""),
        # Kimi-Linear, as published, and as mlx-lm and transformers hold it.
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w3\.", ".up_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.mlp\.e_score_correction_bias", ".mlp.gate.e_score_correction_bias"),
        (r"_conv\.conv\.", "_conv1d."),
        (r"\.forget_gate\.", "."),
    ]
]

STACKED_EXPERTS = re.compile(r"(.*\.mlp)\.(?:switch_mlp|experts)\.([a-z_]+_proj)(?:\.weight)?")
OFFSET_NORM = re.compile(r"(^norm|^mtp\.\w*norm\w*|layernorm|[qk]_norm)\.weight$")


def canonical(stored: dict[str, Tensor], family: str, *, head: bool = False) -> dict[str, Tensor]:
    """The language model's tensors, or its head's. All but Qwen3.5's norms are views."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        if not towers.IN_FOLDER.match(name):
            for pattern, replacement in RENAMES:
                name = pattern.sub(replacement, name)
            if name.startswith(HEAD) == head:
                tensors.update(unstacked(name, tensor))
    if family == "qwen3_5" and not _written_by_mlx(stored):
        # The originals store how far each factor is from one.
        for name in filter(OFFSET_NORM.search, tensors):
            tensors[name] = Tensor.of(tensors[name].to_float32() + 1)
    return tensors


def unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if name.endswith(".self_attn.conv1d.weight") and tensor.shape:
        rows = tensor.shape[0] // 3
        for index, part in enumerate("qkv"):
            yield name.replace("conv1d", f"{part}_conv1d"), tensor[index * rows :][:rows]
        return
    match = STACKED_EXPERTS.fullmatch(name)
    if not match or len(tensor.shape) != 3:
        yield name, tensor
        return
    (mlp, projection), (experts, rows, _) = match.groups(), tensor.shape
    for expert in range(experts):
        prefix, matrix = f"{mlp}.experts.{expert}", tensor[expert]
        if projection == "gate_up_proj":
            yield f"{prefix}.gate_proj.weight", matrix[: rows // 2]
            yield f"{prefix}.up_proj.weight", matrix[rows // 2 :]
        else:
            yield f"{prefix}.{projection}.weight", matrix


def _written_by_mlx(stored: dict[str, Tensor]) -> bool:
    """MLX keeps a convolution's channels last, and nothing else tells the layouts apart."""
    return any(
        name.endswith("linear_attn.conv1d.weight") and tensor.shape[-1:] == (1,)
        for name, tensor in stored.items()
    )
