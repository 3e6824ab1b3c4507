"""One naming and one form for the tensors of a vision tower, from every published layout.

Names follow the original checkpoints, without their prefix: `blocks.0.norm1.weight`. Queries, keys
and values have a matrix each. A convolution never overlaps itself here, so it is a matrix too, over
a window's rows, columns and channels in that order.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.tensor import Encoding, Tensor

IN_FOLDER = re.compile(r"(model\.|language_model\.)?(visual|vision_tower)\.")
IN_GGUF = re.compile(r"(v|mm)\.")
PATCHES, DOWNSAMPLE = "patch_embed.proj.weight", "downsample.weight"
COLOURS = 3

RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (f"^{IN_FOLDER.pattern}", ""),
        # Ollama's names.
        (r"^v\.", ""),
        (r"^blk\.", "blocks."),
        (r"\.ln([12])\.", r".norm\1."),
        (r"\.attn_out\.", ".attn.proj."),
        (r"\.attn_([qkv])\.", r".attn.\1_proj."),
        (r"\.attn_", ".attn."),
        (r"\.ffn_(gate|up|down)\.", r".mlp.\1_proj."),
        (r"^patch_(embed|embd|embd_0)\.(weight|bias)", r"patch_embed.proj.\2"),
        (r"^post_ln\.", "post_layernorm."),
        (r"^mm\.patch_merger\.", "downsample."),
        (r"^mm\.model\.fc\.", "merger.proj."),
        (r"^mm\.post_norm\.", "merger.post_projection_norm."),
        (r"^mm\.(gate|up|down)\.", r"merger.\1_proj."),
    ]
]
SECOND_FRAME = "patch_embd_1.weight"  # Ollama stores GLM-OCR's two frames apart.


def renamed(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tower's tensors among those stored, still views of their files. Without one, none."""
    tower = {}
    for name, tensor in stored.items():
        if IN_FOLDER.match(name) or IN_GGUF.match(name):
            for pattern, replacement in RENAMES:
                name = pattern.sub(replacement, name)
            tower[name] = tensor
    return tower if PATCHES in tower else {}


def canonical_tower(tower: dict[str, Tensor]) -> dict[str, Tensor]:
    """This copies the convolutions, so it is left until the tower is needed."""
    tensors = dict(part for name, tensor in tower.items() for part in _unfused(name, tensor))
    frames = [tensors.pop(name) for name in (PATCHES, SECOND_FRAME) if name in tensors]
    tensors[PATCHES] = _for_still_images(frames)
    if DOWNSAMPLE in tensors:
        windows = channels_last(tensors[DOWNSAMPLE])
        matrix = windows.to_float32().reshape(len(windows.arrays[0]), -1)
        tensors[DOWNSAMPLE] = Tensor.encode(matrix, Encoding(windows.encoding.dtype))
    return tensors


def channels_last(kernel: Tensor) -> Tensor:
    """A convolution as MLX keeps it. The originals end in the two sides of a square instead."""
    shape = kernel.shape
    if len(shape) < 4 or shape[-1] != shape[-2] or kernel.encoding.quantized:
        return kernel
    return replace(kernel, arrays=(np.moveaxis(kernel.arrays[0], 1, -1),))


def _unfused(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if ".attn.qkv." in name and tensor.shape and tensor.shape[0] % 3 == 0:
        rows = tensor.shape[0] // 3
        for index, part in enumerate("qkv"):
            yield name.replace(".qkv.", f".{part}_proj."), tensor[index * rows :][:rows]
    else:
        yield name, tensor


def _for_still_images(kernels: list[Tensor]) -> Tensor:
    """The towers are made for video. Every frame of a still is the same, so their weights add."""
    frames: list[NDArray[np.float32]] = []
    for kernel in kernels:
        values = kernel.to_float32()
        if values.ndim == 4:  # Ollama has joined the first two axes, or stored a single frame.
            is_joined = values.shape[1] != COLOURS
            values = (
                values.reshape(-1, COLOURS, *values.shape[1:]) if is_joined else values[:, :, None]
            )
        frames.append(channels_last(Tensor.of(values)).to_float32().sum(axis=1))
    return Tensor.of(np.sum(frames, axis=0).reshape(len(frames[0]), -1))
