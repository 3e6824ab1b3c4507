"""The CPU kernel set: NumPy arrays of float32, and machine code that LLVM makes for this processor.

It evaluates nothing in MLX. On a Mac even MLX's CPU buffers come from Metal, and Metal is what
this set is the fallback for.
"""

import mmap
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy import ascontiguousarray as packed
from numpy.typing import NDArray

from mlx_runner.checkpoints.tensor import Tensor
from mlx_runner.kernels.cpu import attention, compiler, recurrence, rowwise, vision
from mlx_runner.kernels.cpu.functions import TILE_TOKENS
from mlx_runner.kernels.cpu.matrices import Matrix, Stack
from mlx_runner.kernels.cpu.products import MOST_TILED_TOKENS
from mlx_runner.kernels.interface import Array, Convolution, Kernels


class CpuKernels(Kernels):
    xp = np
    dtype = np.float32
    itemsize = 4
    queues_work = False
    prefill_chunk = MOST_TILED_TOKENS

    def __init__(self, on_compile: Callable[[], None]) -> None:
        compiler.on_compile = on_compile
        np.seterr(all="ignore")  # Overflow is caught once, in the logits, as it is on the GPU.

    def array(self, values: NDArray[np.float32], dtype: Any = None) -> Array:
        return packed(values, np.float32)

    def linear(self, parts: Sequence[Tensor]) -> Matrix:
        return Matrix(parts)

    def experts(self, matrices: Sequence[Tensor]) -> Stack:
        return Stack(matrices)

    def convolution(self, weight: NDArray[np.float32]) -> Convolution:
        return partial(_convolve, self.array(weight.T))

    def heads(self, x: Array, size: int) -> Array:
        return x.reshape(len(x), -1, size)

    def split(self, x: Array, cuts: Sequence[int], axis: int) -> Sequence[Array]:
        before = (slice(None),) * (axis % x.ndim)  # `np.split` takes five times as long.
        return [x[(*before, slice(*ends))] for ends in pairwise((0, *cuts, None))]

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        out, tokens = np.empty(x.shape, np.float32), len(x)
        rowwise.rms_norm(
            tokens, packed(x), weight, out, width=x.size // tokens, size=len(weight), eps=eps
        )
        return out

    def sigmoid(self, x: Array) -> Array:
        out = np.empty(x.shape, np.float32)
        rowwise.sigmoid(len(x), packed(x), out, width=x.size // len(x))
        return out

    def softmax(self, x: Array) -> Array:
        weights = np.exp(x - x.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)

    def swiglu(self, gate: Array, up: Array) -> Array:
        out = np.empty(up.shape, np.float32)
        rowwise.swiglu(len(up), packed(gate), packed(up), out, width=up.size // len(up))
        return out

    def rotation(self, positions: Array, wavelengths: Array) -> Any:
        angles = positions[:, None].astype(np.float32) * (1 / wavelengths)
        return np.cos(angles), np.sin(angles)

    def rope(self, x: Array, rotation: Any) -> Array:
        (tokens, heads, size), (cos, sin), out = x.shape, rotation, x.copy()
        rowwise.rope(tokens, out, cos, sin, width=heads * size, size=size, pairs=cos.shape[1])
        return out

    def attention(
        self, queries: Array, keys: Array, values: Array, length: int, value_size: int, scale: float
    ) -> Array:
        (tokens, heads, size), (kv_heads, capacity, value_stride) = queries.shape, values.shape
        out = np.empty((tokens, heads, value_size), np.float32)
        if tokens <= attention.MOST_FEW:
            attend, tasks = attention.attend_few, heads // attention.sharing_heads(heads, kv_heads)
        else:
            attend, tasks = attention.attend_tiled, -(-tokens // TILE_TOKENS) * heads
        attend(
            *(tasks, packed(queries), keys, values, out, length - tokens, capacity, tokens),
            heads=heads,
            kv_heads=kv_heads,
            size=size,
            value_stride=value_stride,
            value_size=value_size,
            scale=scale,
        )
        return out

    def keeps_scores(self, head_size: int) -> bool:
        return False

    def decay(self, x: Array, bias: Array, rate: Array) -> Array:
        out = np.empty(x.shape, np.float32)
        rowwise.decay(len(x), packed(x), bias, rate, out, width=bias.size)
        return out

    def delta_rule(
        self, queries: Array, keys: Array, values: Array, decay: Array, beta: Array, memory: Array
    ) -> tuple[Array, Array]:
        (_, tokens, heads, value_size), (key_heads, key_size) = values.shape, keys.shape[2:]
        out = np.empty((tokens, 1, heads, value_size), np.float32)
        new_memory = np.empty_like(memory)
        recurrence.delta_rule(
            heads,
            *map(packed, (queries, keys, values, decay, beta)),
            *(memory, new_memory, out, tokens),
            heads=heads,
            key_heads=key_heads,
            key_size=key_size,
            value_size=value_size,
            decay_per_channel=decay.ndim == 4,
        )
        return out, new_memory

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array:
        out = np.empty(x.shape, np.float32)
        vision.layer_norm(len(x), packed(x), weight, bias, out, width=len(weight), eps=eps)
        return out

    def gelu(self, x: Array, approximate: bool = False) -> Array:
        out = np.empty(x.shape, np.float32)
        vision.gelu(len(x), packed(x), out, width=x.shape[1], approximate=approximate)
        return out

    def axial_rotation(self, positions: NDArray[np.int64], wavelengths: Array) -> Any:
        angles = packed(positions, np.float32) * (1 / wavelengths)
        return np.cos(angles), np.sin(angles)

    def full_attention(self, queries: Array, keys: Array, values: Array, scale: float) -> Array:
        (tokens, heads, size), length = queries.shape, keys.shape[1]
        out = np.empty((tokens, heads * size), np.float32)
        # Queries that come after the last key see all of them.
        attention.attend_tiled(
            *(-(-tokens // TILE_TOKENS) * heads, packed(queries), keys, values, out),
            *(length, length, tokens),
            heads=heads,
            kv_heads=heads,
            size=size,
            value_stride=size,
            value_size=size,
            scale=scale,
        )
        return out

    def history(self, heads: int, capacity: int, size: int, source: Array, length: int) -> Array:
        # A mapping of its own goes back to the system when freed; the heap would keep the holes.
        pages = mmap.mmap(-1, heads * capacity * size * self.itemsize, mmap.MAP_PRIVATE)
        buffer = np.frombuffer(pages, np.float32).reshape(heads, capacity, size)
        if length:
            buffer[:, :length] = source[:, :length]
        return buffer

    def write(self, history: Array, position: int, rows: Array) -> None:
        history[:, position : position + len(rows)] = rows.swapaxes(0, 1)


def _convolve(weight: Array, x: Array, tail: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
    window, out = np.concatenate([*tail, x]), np.empty(x.shape, np.float32)
    recurrence.convolve(len(x), window, weight, out, channels=x.shape[1], taps=len(weight))
    return out, list(window[len(x) :, None].copy())
