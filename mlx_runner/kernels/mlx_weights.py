"""Weights as the MLX set holds them: matrices, stacks of experts, and convolutions."""

from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from numpy.typing import NDArray

from mlx_runner.checkpoints.mapping import release
from mlx_runner.checkpoints.repacking import affine_form, repack
from mlx_runner.checkpoints.tensor import Tensor

# From this many (token, expert) pairs on, it pays to visit each expert's weights once.
SORT_EXPERTS_FROM = 64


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
            return self._gather(x, chosen, _rows_of(x.shape[:2], chosen.shape))
        order = mx.argsort(chosen.flatten())
        rows = x.reshape(-1, 1, x.shape[-1])
        products = self._gather(
            rows[order // (chosen.size // len(rows))], chosen.flatten()[order], None
        )
        return products[mx.argsort(order)].reshape(*chosen.shape, 1, -1)

    def each(self, x: mx.array) -> mx.array:
        return as_sequence(self.matrices(as_sequence(x)))

    def _gather(self, x: mx.array, chosen: mx.array, rows: mx.array | None) -> mx.array:
        """Without `rows`, each row of `x` has one choice, and the choices are sorted."""
        stack, is_sorted = self.matrices, rows is None
        if stack.quantized:
            return mx.gather_qmm(
                x,
                stack.weight,
                stack.scales,
                stack.biases,
                lhs_indices=rows,
                rhs_indices=chosen,
                group_size=stack.group_size,
                bits=stack.bits,
                sorted_indices=is_sorted,
            ).astype(x.dtype)
        dtype = x.dtype if self.on_gpu else mx.float32  # MLX's CPU back end takes no other here.
        weight = stack.weight.astype(dtype).swapaxes(-1, -2)
        products = mx.gather_mm(
            x.astype(dtype), weight, lhs_indices=rows, rhs_indices=chosen, sorted_indices=is_sorted
        )
        return products.astype(x.dtype)


class ShortConvolution(Module):
    def __init__(self, weight: mx.array) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.weight = weight[:, :, None]
        self._taps = [mx.contiguous(tap[None].astype(mx.float32)) for tap in weight.T]
        mx.eval(self.weight, self._taps)

    def __call__(self, x: mx.array, tail: Sequence[mx.array]) -> tuple[mx.array, list[mx.array]]:
        if len(x) == 1:  # When traced, this is one kernel, and the tail moves on without a copy.
            rows = [*tail, x]
            mixed = reduce(mx.add, map(mx.multiply, rows, self._taps))
            return _silu(mixed).astype(x.dtype), rows[1:]
        window = mx.concatenate([*tail, x])
        mixed = mx.conv1d(window[None], self.weight, groups=x.shape[1]).squeeze(0)
        # As mere views, the tail's rows would keep the whole window alive.
        rows = [mx.contiguous(window[row : row + 1]) for row in range(len(x), len(window))]
        return _silu(mixed), rows


def as_sequence(x: mx.array) -> mx.array:
    """Between [tokens, heads, 1, size] and [1, heads, tokens, size]. One token is both."""
    return x if x.shape[0] == x.shape[2] == 1 else x.swapaxes(0, 2)


@partial(mx.compile, shapeless=True)
def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


@cache
def _rows_of(inputs: tuple[int, ...], choices: tuple[int, ...]) -> mx.array:
    """The row of input for each choice. Left to itself, MLX would launch a kernel to count them."""
    rows = np.arange(np.prod(inputs), dtype=np.uint32).reshape(inputs)
    return mx.array(np.broadcast_to(rows, choices).copy())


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
