"""The MLX kernel set: Apple's fused operations, on Metal or on MLX's CPU back end."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.tensor import Tensor
from mlx_runner.kernels.interface import Array, Function, Kernels
from mlx_runner.kernels.mlx_weights import Matrix, ShortConvolution, SideBySide, Stack, as_sequence

# Each number of tokens is traced anew. In larger steps the host's time does not matter.
MOST_TRACED_TOKENS = 16
# At other sizes, prefill attention on Metal may take MLX's unfused path.
FUSED_HEAD_SIZES = (64, 72, 80, 96, 128)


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
        # Experts need many rows each. A wide model gets fewer, by the limit on a step's scratch.
        self.prefill_chunk = 2048 if self.on_gpu else 64

    def array(self, values: NDArray[np.float32], dtype: Any = None) -> Array:
        array = mx.array(values).astype(dtype or self.dtype)
        mx.eval(array)
        return array

    def linear(self, parts: Sequence[Tensor]) -> Matrix | SideBySide:
        runs = [
            Matrix(list(run), self.dtype) for _, run in groupby(parts, lambda part: part.encoding)
        ]
        return runs[0] if len(runs) == 1 else SideBySide(runs)

    def experts(self, matrices: Sequence[Tensor]) -> Stack:
        return Stack(matrices, self.dtype, self.on_gpu)

    def convolution(self, weight: NDArray[np.float32]) -> ShortConvolution:
        return ShortConvolution(self.array(weight))

    def heads(self, x: Array, size: int) -> Array:
        # Each token is a sequence of one. So it gets its own position in `rope`, and a decode step
        # goes through attention and the experts without a change of shape.
        return x.reshape(len(x), -1, 1, size)

    def split(self, x: Array, cuts: Sequence[int], axis: int) -> Sequence[Array]:
        parts = list(mx.split(x, list(cuts), axis)) if cuts else [x]
        if axis == 0 and max(map(len, parts)) > MOST_TRACED_TOKENS:
            # A lone token lives on in a convolution's tail. As a view it would hold all of `x`.
            return [mx.contiguous(part) if len(part) == 1 else part for part in parts]
        return parts

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        return mx.fast.rms_norm(x, weight, eps)

    def sigmoid(self, x: Array) -> Array:
        return mx.sigmoid(x)

    def softmax(self, x: Array) -> Array:
        return mx.softmax(x, axis=-1, precise=True)

    def swiglu(self, gate: Array, up: Array) -> Array:
        return _swiglu(gate, up)

    def rotation(self, positions: Array, wavelengths: Array) -> Any:
        return positions, wavelengths

    def rope(self, x: Array, rotation: Any) -> Array:
        if rotation[0].ndim > 1:  # From `axial_rotation`.
            return _turn_by_table(x, *rotation)
        positions, lengths = rotation
        pairs = lengths.size
        return mx.fast.rope(
            x, 2 * pairs, traditional=False, base=None, scale=1.0, offset=positions, freqs=lengths
        )

    def attention(
        self, queries: Array, keys: Array, values: Array, length: int, value_size: int, scale: float
    ) -> Array:
        attended = mx.fast.scaled_dot_product_attention(
            as_sequence(queries),
            keys[:, :, :length],
            values[:, :, :length, :value_size],
            scale=scale,
            mask="causal" if len(queries) > 1 else None,
        )
        return as_sequence(attended)

    def keeps_scores(self, head_size: int) -> bool:
        return not (self.on_gpu and head_size in FUSED_HEAD_SIZES)

    def decay(self, x: Array, bias: Array, rate: Array) -> Array:
        return _decay(x, bias, rate)

    def delta_rule(
        self, queries: Array, keys: Array, values: Array, decay: Array, beta: Array, memory: Array
    ) -> tuple[Array, Array]:
        output, memory = mx.fast.gated_delta_update(queries, keys, values, decay, beta, memory)
        return output.astype(values.dtype).reshape(-1, 1, *values.shape[2:]), memory

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array:
        return mx.fast.layer_norm(x, weight, bias, eps)

    def gelu(self, x: Array, approximate: bool = False) -> Array:
        return _approximate_gelu(x) if approximate else _gelu(x)

    def axial_rotation(self, positions: NDArray[np.int64], wavelengths: Array) -> Any:
        angles = mx.array(positions.astype(np.float32))[:, None, None] / wavelengths
        return mx.cos(angles), mx.sin(angles)

    def full_attention(self, queries: Array, keys: Array, values: Array, scale: float) -> Array:
        attend = mx.fast.scaled_dot_product_attention
        attended = attend(as_sequence(queries), keys, values, scale=scale)
        return attended.swapaxes(1, 2).reshape(len(queries), -1)

    def history(self, heads: int, capacity: int, size: int, source: Array, length: int) -> Array:
        buffer = mx.zeros((1, heads, capacity, size), self.dtype)
        if length:
            buffer[:, :, :length] = source[:, :, :length]
        return buffer

    def write(self, history: Array, position: int, rows: Array) -> None:
        history[:, :, position : position + len(rows)] = as_sequence(rows)

    def traced(self, function: Function) -> Function:
        """MLX replays the graph without Python, and fuses neighbouring elementwise operations."""
        compiled = mx.compile(function)

        def call(tokens: Array, *others: Any) -> Any:
            return (compiled if len(tokens) <= MOST_TRACED_TOKENS else function)(tokens, *others)

        return cast(Function, call)

    def submit(self, *arrays: Any) -> None:
        mx.async_eval(*arrays)  # type: ignore[no-untyped-call]

    def wait(self, *arrays: Any) -> None:
        mx.eval(*arrays)

    def drain(self) -> None:
        with suppress(RuntimeError):
            mx.synchronize()

    def keep_resident(self, nbytes: int) -> None:
        if self.on_gpu:
            mx.set_wired_limit(min(nbytes, recommended_working_set()))

    def limit_buffer_cache(self, nbytes: int) -> None:
        mx.set_cache_limit(nbytes)
        mx.clear_cache()


def has_metal() -> bool:
    """MLX's build for macOS always has Metal, but a sandbox or a VM may have no GPU."""
    return mx.metal.is_available() and mx.device_count(mx.gpu) > 0


def recommended_working_set() -> int:
    return int(mx.device_info(mx.gpu)["max_recommended_working_set_size"])


def _turn_by_table(x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    """The fused operation takes only one position for each token."""
    pairs = cos.shape[-1]
    turned = _turned(x[..., :pairs], x[..., pairs : 2 * pairs], cos, sin)
    unturned = [x[..., 2 * pairs :]] if 2 * pairs < x.shape[-1] else []
    return mx.concatenate([*turned, *unturned], axis=-1)


# Compiling fuses each of these into one kernel launch.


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
