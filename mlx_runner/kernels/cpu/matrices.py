"""The CPU set's `Linear` and `Experts`."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.tensor import Tensor
from mlx_runner.kernels.cpu.tables import Float32, Int64, table_of


class Matrix:
    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._width = parts[0].shape[1]
        *starts, self._outputs = accumulate((part.shape[0] for part in parts), initial=0)
        alike = groupby(zip(parts, starts, strict=True), lambda placed: placed[0].encoding)
        self._tables = [table_of(list(placed)) for _, placed in alike]

    def __call__(self, x: Float32) -> Float32:
        x, job = np.ascontiguousarray(x), _one_job(len(x))
        out = np.empty((len(x), self._outputs), np.float32)
        for table in self._tables:
            table.multiply(job, x, out)
        return out

    def rows(self, indices: NDArray[np.integer]) -> Float32:
        (table,), out = self._tables, np.empty((len(indices), self._width), np.float32)
        # The kernel reads wherever it is told to, so an index out of range must stop here.
        table.rows(np.ravel_multi_index((indices,), (self._outputs,)), out)
        return out


class Stack:
    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self._count, (self._outputs, self._width) = len(matrices), matrices[0].shape
        self._table = table_of([(matrix, 0) for matrix in matrices], self._count)

    def __call__(self, x: Float32, chosen: NDArray[np.integer]) -> Float32:
        # Sorted by expert, each one's tokens are consecutive and its weights are read once.
        order = np.argsort(chosen, axis=None)
        rows = x.reshape(-1, self._width)
        counts = np.bincount(chosen.ravel())
        experts = counts.nonzero()[0]
        counts = counts[experts]
        jobs = np.stack([experts, counts.cumsum() - counts, counts], axis=1)
        products = np.empty((chosen.size, self._outputs), np.float32)
        self._table.multiply(jobs, rows[order // (chosen.size // len(rows))], products)
        return products[np.argsort(order)].reshape(*chosen.shape, -1)

    def each(self, x: Float32) -> Float32:
        return self(x, np.broadcast_to(np.arange(self._count), x.shape[:2]))


@cache
def _one_job(tokens: int) -> Int64:
    return np.array([[0, 0, tokens]], np.int64)
