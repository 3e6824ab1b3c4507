"""A tensor as it is stored: a view of the file's bytes, and how to read them as numbers."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# NumPy has no bfloat16, so its bits are held as uint16.
FLOAT_TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


class Encoding(NamedTuple):
    """Plain floats, or MLX's affine codes: `weight = code * scale + bias`, per group of a row."""

    dtype: str  # Of the weights themselves, or else of their scales and biases.
    bits: int = 0
    group_size: int = 0

    @property
    def quantized(self) -> bool:
        return self.bits > 0


@dataclass(frozen=True)
class Tensor:
    encoding: Encoding
    arrays: tuple[NDArray[Any], ...]  # (weights,) or (codes, scales, biases)

    @staticmethod
    def of(values: NDArray[Any]) -> "Tensor":
        return Tensor(Encoding("float32"), (np.ascontiguousarray(values, np.float32),))

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, last = self.arrays[0].shape
        return (*leading, last * 32 // self.encoding.bits if self.encoding.quantized else last)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def __getitem__(self, rows: int | slice) -> "Tensor":
        """A view along the first axis. Groups lie within rows, so this never splits one."""
        return replace(self, arrays=tuple(array[rows] for array in self.arrays))

    def to_float32(self) -> NDArray[np.float32]:
        """A decoded copy. It is meant for small tensors: matrices stay as they are stored."""
        if not self.encoding.quantized:
            return self._widen(self.arrays[0])
        packed, scales, biases = self.arrays
        bits = np.unpackbits(packed.view(np.uint8), axis=-1, bitorder="little")
        bits = bits.reshape(*scales.shape, self.encoding.group_size, self.encoding.bits)
        codes = np.packbits(bits, axis=-1, bitorder="little")[..., 0]
        weights = codes * self._widen(scales)[..., None] + self._widen(biases)[..., None]
        return np.asarray(weights, np.float32).reshape(self.shape)

    def _widen(self, floats: NDArray[Any]) -> NDArray[np.float32]:
        if self.encoding.dtype == "bfloat16":
            return (floats.astype(np.uint32) << 16).view(np.float32)
        return floats.astype(np.float32)
