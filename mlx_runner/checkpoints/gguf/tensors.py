"""A GGUF's tensors in the canonical form: views of the file, with the conversion undone."""

import mmap
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.blocks import BLOCK_TYPES
from mlx_runner.checkpoints.config import Config
from mlx_runner.checkpoints.gguf.header import Placed
from mlx_runner.checkpoints.glm import in_halves
from mlx_runner.checkpoints.mapping import map_file
from mlx_runner.checkpoints.naming import unstacked
from mlx_runner.checkpoints.safetensors import FLOAT_NAMES
from mlx_runner.checkpoints.tensor import FLOAT_TYPES, Encoding, Tensor
from mlx_runner.errors import LoadError

LARGEST_DECAY = 1 << 20  # It has a number for each head, and it is decoded at once.


def read_tensors(placed: dict[str, Placed], config: Config) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in views(placed).items():
        tensors.update(_restored(name, tensor, config))
    return tensors


def views(placed: dict[str, Placed]) -> dict[str, Tensor]:
    files = {path: map_file(path) for path in {place.path for place in placed.values()}}
    return {name: _view(files[place.path], place) for name, place in placed.items()}


def _view(content: mmap.mmap, place: Placed) -> Tensor:
    if place.start + place.nbytes > len(content):  # Kernels read wherever they are told to.
        raise LoadError(f"{place.path} has been truncated since it was opened.")
    stored = np.frombuffer(content, np.uint8, place.nbytes, place.start)
    stored = stored.reshape(*place.shape[:-1], -1)
    if place.kind in FLOAT_NAMES:
        dtype = FLOAT_NAMES[place.kind]
        return Tensor(Encoding(dtype), (stored.view(FLOAT_TYPES[dtype]),))
    kind = BLOCK_TYPES[place.kind]
    return Tensor(Encoding("float16", kind.bits, kind.weights, place.kind), (stored,))


def _restored(name: str, tensor: Tensor, config: Config) -> Iterator[tuple[str, Tensor]]:
    rows = tensor.shape[0]
    if ".experts." in name and rows != config.get("num_experts"):
        raise LoadError(f"{config.origin}: {name} has {rows} experts, unlike its metadata.")
    if name.endswith("A_log") and tensor.nbytes <= LARGEST_DECAY:  # It is stored as -exp(A_log).
        with np.errstate(all="ignore"):
            tensor = Tensor.of(np.log(-tensor.to_float32()))
    if name.endswith(".offset") and len(tensor.shape) == 1:
        name, tensor = name.replace(".offset", ".weight"), Tensor.of(tensor.to_float32() + 1)
    if name.endswith("shared_expert_gate.weight") and len(tensor.shape) == 1:
        tensor = replace(tensor, arrays=(tensor.arrays[0][None],))
    if config.family == "llama" and (".q_proj." in name or ".k_proj." in name):
        tensor = replace(tensor, row_order=_in_halves(rows, config))
    if config.get("value_heads_tiled") and ".linear_attn." in name:
        tensor = replace(tensor, row_order=_in_groups(name.split(".")[3], rows, config))
    yield from unstacked(name, tensor)


# Where the number of rows is wrong, these give no order, and the model then refuses the shape.


def _in_halves(rows: int, config: Config) -> NDArray[np.int64] | None:
    """Two rows that rotate together are neighbours in a GGUF. We keep them half a head apart."""
    size, rotating = config.size("head_dim"), config.section("rope_parameters").size("rotary_dim")
    if rows % size or rows > config.size("num_attention_heads") * size:
        return None
    return in_halves(rows, size, rotating)


def _in_groups(module: str, rows: int, config: Config) -> NDArray[np.int64] | None:
    """In a GGUF, value heads take the key heads in turn. We keep those of one key head together.

    `out_proj` has them in its columns, where a block may span two heads. It stays as it is, and
    the model hands it its input in that order.
    """
    heads, key_heads = config.heads("linear_num_value_heads", "linear_num_key_heads")
    values = heads * config.size("linear_value_head_dim")
    keys = 2 * key_heads * config.size("linear_key_head_dim")
    sizes = dict.fromkeys(("in_proj_a", "in_proj_b", "A_log", "dt_bias"), (0, heads))
    sizes |= {"in_proj_z": (0, values), "in_proj_qkv": (keys, values), "conv1d": (keys, values)}
    kept, moved = sizes.get(module, (0, 0))
    if heads == key_heads or rows != kept + moved:
        return None
    tiled = np.arange(kept, rows).reshape(heads // key_heads, key_heads, -1)
    return np.concatenate([np.arange(kept), tiled.swapaxes(0, 1).ravel()])
