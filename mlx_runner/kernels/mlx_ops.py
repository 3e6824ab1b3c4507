"""The MLX kernel set: Apple's fused operations, on Metal or on MLX's CPU back end."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from numpy.typing import NDArray

from mlx_runner.checkpoints.mapping import release
from mlx_runner.checkpoints.repacking import affine_form, repack
from mlx_runner.checkpoints.tensor import Tensor
from mlx_runner.kernels.interface import Array, Kernels

# From this many (token, expert) pairs on, it pays to visit each expert's weights once.
SORT_EXPERTS_FROM = 64
# At other sizes, prefill attention on Metal may take MLX's unfused path.
FUSED_HEAD_SIZES = (64, 80, 128)


class MlxKernels(Kernels):
    xp = mx
    queues_work = True

    def __init__(self, device: str, dtype: str) -> None:
        self.on_gpu = device == "gpu"
        mx.set_default_device(mx.Device(mx.gpu if self.on_gpu else mx.cpu))
        if not self.on_gpu:
            mx.disable_compile()  # There it would run a C++ compiler for every new shape.
        self.dtype = getattr(mx, dtype)
        self.itemsize = self.dtype.size
        # macOS kills a command buffer that runs for long, so even the GPU takes modest chunks.
        self.prefill_chunk = 512 if self.on_gpu else 64

    def array(self, values: NDArray[np.float32], dtype: Any = None) -> Array:
        array = mx.array(values).astype(dtype or self.dtype)
        mx.eval(array)
        return array

    def linear(self, parts: Sequence[Tensor]) -> "Matrix | SideBySide":
        runs = [
            Matrix(list(run), self.dtype) for _, run in groupby(parts, lambda part: part.encoding)
        ]
        return runs[0] if len(runs) == 1 else SideBySide(runs)

    def experts(self, matrices: Sequence[Tensor]) -> "Stack":
        return Stack(matrices, self.dtype, self.on_gpu)

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        return mx.fast.rms_norm(x, weight, eps)

    def sigmoid(self, x: Array) -> Array:
        return mx.sigmoid(x)

    def swiglu(self, gate: Array, up: Array) -> Array:
        return _swiglu(gate, up)

    def rotation(self, positions: Array, wavelengths: Array) -> Any:
        return partial(_turn_by_position, positions, wavelengths)

    def rope(self, x: Array, rotation: Any) -> Array:
        return rotation(x)

    def attention(
        self, queries: Array, keys: Array, values: Array, length: int, value_size: int, scale: float
    ) -> Array:
        tokens = len(queries)
        attended = mx.fast.scaled_dot_product_attention(
            _heads_first(queries),
            keys[:, :, :length],
            values[:, :, :length, :value_size],
            scale=scale,
            mask="causal" if tokens > 1 else None,
        )
        return (attended.swapaxes(1, 2) if tokens > 1 else attended).reshape(tokens, -1)

    def keeps_scores(self, head_size: int) -> bool:
        return not (self.on_gpu and head_size in FUSED_HEAD_SIZES)

    def convolve(self, x: Array, tail: Array, weight: Array) -> tuple[Array, Array]:
        window = mx.concatenate([tail, x])
        mixed = mx.conv1d(window[None], weight.T[:, :, None], groups=x.shape[1]).squeeze(0)
        # As a mere view, the tail would keep the whole window alive.
        return _silu(mixed), mx.contiguous(window[len(x) :])

    def decay(self, x: Array, bias: Array, rate: Array) -> Array:
        return _decay(x, bias, rate)

    def delta_rule(
        self, queries: Array, keys: Array, values: Array, decay: Array, beta: Array, memory: Array
    ) -> tuple[Array, Array]:
        inputs = (queries, keys, values, decay, beta.astype(mx.float32), memory)
        output, memory = mx.fast.gated_delta_update(*(array[None] for array in inputs))
        return output.squeeze(0).astype(values.dtype), memory.squeeze(0)

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array:
        return mx.fast.layer_norm(x, weight, bias, eps)

    def gelu(self, x: Array, approximate: bool = False) -> Array:
        return _approximate_gelu(x) if approximate else _gelu(x)

    def axial_rotation(self, positions: NDArray[np.int64], wavelengths: Array) -> Any:
        angles = mx.array(positions.astype(np.float32))[:, None] / wavelengths
        return partial(_turn_by_table, mx.cos(angles), mx.sin(angles))

    def full_attention(self, queries: Array, keys: Array, values: Array, scale: float) -> Array:
        attend = mx.fast.scaled_dot_product_attention
        attended = attend(_heads_first(queries), keys, values, scale=scale)
        return attended.swapaxes(1, 2).reshape(len(queries), -1)

    def history(self, heads: int, capacity: int, size: int, source: Array, length: int) -> Array:
        buffer = mx.zeros((1, heads, capacity, size), self.dtype)
        if length:
            buffer[:, :, :length] = source[:, :, :length]
        return buffer

    def write(self, history: Array, position: int, rows: Array) -> None:
        history[:, :, position : position + len(rows)] = _heads_first(rows)

    def submit(self, *arrays: Any) -> None:
        mx.async_eval(*arrays)  # type: ignore[no-untyped-call]

    def wait(self, *arrays: Any) -> None:
        mx.eval(*arrays)

    def keep_resident(self, nbytes: int) -> None:
        if self.on_gpu:
            mx.set_wired_limit(min(nbytes, recommended_working_set()))

    def limit_buffer_cache(self, nbytes: int) -> None:
        mx.set_cache_limit(nbytes)
        mx.clear_cache()


def has_metal() -> bool:
    return mx.metal.is_available()


def recommended_working_set() -> int:
    return int(mx.device_info(mx.gpu)["max_recommended_working_set_size"])


class Stored(Module):
    """Tensors of one encoding, joined along their rows. Only GGUF's blocks change their form."""

    def __init__(self, tensors: Sequence[Tensor], dtype: mx.Dtype, *stacked: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        form = affine_form(tensors[0].encoding)
        self.quantized, self.bits, self.group_size = form.quantized, form.bits, form.group_size
        self.dtype = dtype
        arrays = _repack(tensors) if tensors[0].encoding.blocks else _join(tensors, dtype)
        for name, array in zip(("weight", "scales", "biases"), arrays, strict=False):
            self[name] = array.reshape(*stacked, -1, array.shape[-1])
            mx.eval(self[name])

    def __call__(self, x: mx.array) -> mx.array:
        if not self.quantized:
            return mx.matmul(x, self.weight.swapaxes(-1, -2))
        return mx.quantized_matmul(
            x, self.weight, self.scales, self.biases, group_size=self.group_size, bits=self.bits
        ).astype(x.dtype)  # Scales that are wider than `x` would widen the result.


class Matrix(Stored):
    def rows(self, indices: mx.array) -> mx.array:
        rows: mx.array = self.weight[indices]
        if not self.quantized:
            return rows
        scales, biases = self.scales[indices], self.biases[indices]
        rows = mx.dequantize(rows, scales, biases, group_size=self.group_size, bits=self.bits)
        return rows.astype(self.dtype)


class SideBySide(Module):
    """Matrices that could not be joined, because they are quantised differently."""

    def __init__(self, parts: list[Matrix]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.parts = parts

    def __call__(self, x: mx.array) -> mx.array:
        return mx.concatenate([part(x) for part in self.parts], axis=-1)

    def rows(self, indices: mx.array) -> mx.array:
        raise NotImplementedError("an embedding is a single matrix")


class Stack(Module):
    def __init__(self, matrices: Sequence[Tensor], dtype: mx.Dtype, on_gpu: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.matrices = Stored(matrices, dtype, len(matrices))
        self.on_gpu = on_gpu

    def __call__(self, x: mx.array, chosen: mx.array) -> mx.array:
        if chosen.size < SORT_EXPERTS_FROM:
            return self._gather(x[:, :, None], chosen, is_sorted=False).squeeze(2)
        order = mx.argsort(chosen.flatten())
        rows = x.reshape(-1, 1, x.shape[-1])
        products = self._gather(
            rows[order // (chosen.size // len(rows))], chosen.flatten()[order], is_sorted=True
        )
        return products[mx.argsort(order)].reshape(*chosen.shape, -1)

    def each(self, x: mx.array) -> mx.array:
        return self.matrices(x.swapaxes(0, 1)).swapaxes(0, 1)

    def _gather(self, x: mx.array, chosen: mx.array, is_sorted: bool) -> mx.array:
        stack = self.matrices
        if stack.quantized:
            return mx.gather_qmm(
                x,
                stack.weight,
                stack.scales,
                stack.biases,
                rhs_indices=chosen,
                group_size=stack.group_size,
                bits=stack.bits,
                sorted_indices=is_sorted,
            ).astype(x.dtype)
        dtype = x.dtype if self.on_gpu else mx.float32  # MLX's CPU back end takes no other here.
        weight = stack.weight.astype(dtype).swapaxes(-1, -2)
        products = mx.gather_mm(
            x.astype(dtype), weight, rhs_indices=chosen, sorted_indices=is_sorted
        )
        return products.astype(x.dtype)


def _join(tensors: Sequence[Tensor], dtype: mx.Dtype) -> Iterator[mx.array]:
    for pieces in zip(*(tensor.arrays for tensor in tensors), strict=True):
        yield _upload(np.concatenate(pieces) if len(pieces) > 1 else pieces[0], dtype)
        for piece in pieces:
            release(piece)


def _repack(tensors: Sequence[Tensor]) -> list[mx.array]:
    """The arrays are filled in place, so even the largest tensor is never held twice."""
    form = affine_form(tensors[0].encoding)
    rows, width = sum(tensor.shape[0] for tensor in tensors), tensors[0].shape[1]
    arrays = [mx.zeros((rows, width * form.bits // 32), mx.uint32)]
    arrays += [mx.zeros((rows, width // form.group_size), getattr(mx, form.dtype)) for _ in "sb"]
    mx.eval(arrays)
    repack(tensors, [np.array(array, copy=False) for array in arrays])
    return arrays


def _upload(stored: NDArray[Any], dtype: mx.Dtype) -> mx.array:
    array = mx.array(stored)
    if stored.dtype == np.uint16:
        array = array.view(mx.bfloat16)
    if mx.issubdtype(array.dtype, mx.floating):
        array = array.astype(dtype)
    mx.eval(array)
    return array


def _heads_first(x: mx.array) -> mx.array:
    """[tokens, heads, size] as the [1, heads, tokens, size] that MLX's attention takes."""
    tokens, heads, size = x.shape
    return x.reshape(1, heads, 1, size) if tokens == 1 else x.swapaxes(0, 1)[None]


def _turn_by_position(positions: mx.array, wavelengths: mx.array, x: mx.array) -> mx.array:
    # Each token goes in as a sequence of its own, which is how it gets its own position.
    rotated = mx.fast.rope(
        x[:, :, None],
        2 * wavelengths.size,
        traditional=False,
        base=None,
        scale=1.0,
        offset=positions,
        freqs=wavelengths,
    )
    return rotated.squeeze(2)


def _turn_by_table(cos: mx.array, sin: mx.array, x: mx.array) -> mx.array:
    """The fused operation takes only one position for each token."""
    pairs = cos.shape[-1]
    turned = _turned(x[..., :pairs], x[..., pairs : 2 * pairs], cos, sin)
    unturned = [x[..., 2 * pairs :]] if 2 * pairs < x.shape[-1] else []
    return mx.concatenate([*turned, *unturned], axis=-1)


# Compiling fuses each of these into one kernel launch.


@partial(mx.compile, shapeless=True)
def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


@partial(mx.compile, shapeless=True)
def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


@partial(mx.compile, shapeless=True)
def _turned(x: mx.array, y: mx.array, cos: mx.array, sin: mx.array) -> tuple[mx.array, mx.array]:
    return (x * cos - y * sin).astype(x.dtype), (y * cos + x * sin).astype(x.dtype)


@partial(mx.compile, shapeless=True)
def _gelu(x: mx.array) -> mx.array:
    wide = x.astype(mx.float32)
    return (wide * (1 + mx.erf(wide / math.sqrt(2))) / 2).astype(x.dtype)


@partial(mx.compile, shapeless=True)
def _approximate_gelu(x: mx.array) -> mx.array:
    wide = x.astype(mx.float32)  # In float16 the cube would overflow from 41 on.
    share = mx.sigmoid(2 * math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    return (wide * share).astype(x.dtype)


@partial(mx.compile, shapeless=True)
def _decay(x: mx.array, bias: mx.array, rate: mx.array) -> mx.array:
    return mx.exp(rate * mx.logaddexp(x.astype(mx.float32) + bias, 0.0))
