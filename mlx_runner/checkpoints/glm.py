"""GLM-OCR's text tensors in the form that Llama's layers take, and back."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.config import Config
from mlx_runner.checkpoints.tensor import Tensor

ROTATED = re.compile(r"\.self_attn\.[qk]_proj\.")


def as_llama_has_them(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Gate and up are apart, and two rows that rotate together are half a head apart."""
    size = config.head_size
    rope = Config(config.settings | config.section("rope_parameters").settings, config.origin)
    rotating = int(size * min(rope.number("partial_rotary_factor", 1.0), 1))
    predicting = f"layers.{config.size('num_hidden_layers')}."
    changed = {}
    for name, tensor in tensors.items():
        if name.startswith(predicting) or not tensor.shape:
            continue
        rows = tensor.shape[0]
        if ".gate_up_proj." in name:
            changed[name.replace("gate_up", "gate")] = tensor[: rows // 2]
            changed[name.replace("gate_up", "up")] = tensor[rows // 2 :]
        elif ROTATED.search(name) and rows % size == 0:
            changed[name] = replace(tensor, row_order=in_halves(rows, size, rotating))
        else:
            changed[name] = tensor
    return changed


def as_published(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    published = {}
    for name, tensor in tensors.items():
        if ".gate_proj." in name:
            halves = zip(tensor.arrays, tensors[name.replace("gate", "up")].arrays, strict=True)
            joined = replace(tensor, arrays=tuple(map(np.concatenate, halves)))
            published[name.replace("gate", "gate_up")] = joined
        elif ".up_proj." not in name:
            published[name] = replace(tensor, row_order=None)
    return published


def in_halves(rows: int, size: int, rotating: int) -> NDArray[np.int64]:
    """Where each row of some heads is stored, if those that rotate together are neighbours."""
    heads = np.arange(rows).reshape(-1, size)
    return heads[:, np.r_[0:rotating:2, 1:rotating:2, rotating:size]].ravel()
