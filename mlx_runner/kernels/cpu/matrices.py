"""Weights as the CPU kernels use them: in their files, behind a table of blocks."""

import mmap
from collections.abc import Sequence
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.tensor import Tensor
from mlx_runner.kernels.cpu.functions import TILE_TOKENS
from mlx_runner.kernels.cpu.language import LANES
from mlx_runner.kernels.cpu.products import (
    BLOCK_FIELDS,
    BLOCK_ROWS,
    FIRST_OUTPUT,
    MOST_DOT_TOKENS,
    MOST_TILED_TOKENS,
    ROW_COUNT,
    decode_rows,
    dot_products,
    tile_tokens,
    tiled_products,
)

Float32 = NDArray[np.float32]
Int64 = NDArray[np.int64]

TILE_FROM = TILE_TOKENS * 5 // 8  # With fewer tokens, a tile's idle lanes cost more than it saves.


class Matrix:
    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._parts = parts  # The tables hold bare addresses; this keeps their memory alive.
        self._width = parts[0].shape[1]
        *starts, self._outputs = accumulate((part.shape[0] for part in parts), initial=0)
        runs = groupby(zip(parts, starts, strict=True), lambda placed: placed[0].encoding)
        self._tables = [
            (encoding, np.concatenate([_blocks(*placed) for placed in run]))
            for encoding, run in runs
        ]

    def __call__(self, x: Float32) -> Float32:
        x = np.ascontiguousarray(x)
        out = np.empty((len(x), self._outputs), np.float32)
        if len(x) < TILE_FROM:
            self._dot(x, out)
        else:
            for first in range(0, len(x), MOST_TILED_TOKENS):
                self._tiled(x[first : first + MOST_TILED_TOKENS], out[first:])
        return out

    def rows(self, indices: NDArray[np.integer]) -> Float32:
        ((encoding, table),) = self._tables
        out = np.empty((len(indices), self._width), np.float32)
        # The kernel reads wherever it is told to, so an index out of range must stop here.
        checked = np.ravel_multi_index((indices,), (self._outputs,))
        decode_rows(len(out), table, checked, out, encoding=encoding, width=self._width)
        return out

    def _dot(self, x: Float32, out: Float32) -> None:
        tokens = len(x)
        for encoding, table in self._tables:
            blocks = len(table)
            dot_products(
                *(blocks, table, blocks, _WHOLE_JOBS[tokens], x, out, self._outputs),
                encoding=encoding,
                width=self._width,
                together=min(tokens, MOST_DOT_TOKENS),
            )

    def _tiled(self, x: Float32, out: Float32) -> None:
        tokens, tile_count = len(x), -(-len(x) // TILE_TOKENS)
        tiles = _aligned(tile_count * TILE_TOKENS * self._width)
        tile_tokens(tile_count, x, tokens, tiles, width=self._width)
        for encoding, table in self._tables:
            tiled_products(
                *(len(table), table, tiles, tokens, out, self._outputs),
                encoding=encoding,
                width=self._width,
            )


class Stack:
    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self._matrices = matrices
        self._outputs, self._width = matrices[0].shape
        self._table = np.stack([_blocks(matrix, 0) for matrix in matrices])

    def __call__(self, x: Float32, chosen: NDArray[np.integer]) -> Float32:
        # Sorted by expert, each one's tokens are consecutive and its weights are read once.
        order = np.argsort(chosen, axis=None)
        rows = x.reshape(-1, self._width)
        counts = np.bincount(chosen.ravel())
        experts = counts.nonzero()[0]
        counts = counts[experts]
        jobs = np.stack([experts, counts.cumsum() - counts, counts], axis=1)
        products = np.empty((chosen.size, self._outputs), np.float32)
        blocks = self._table.shape[1]
        dot_products(
            *(len(jobs) * blocks, self._table, blocks, jobs),
            *(rows[order // (chosen.size // len(rows))], products, self._outputs),
            encoding=self._matrices[0].encoding,
            width=self._width,
            together=1 if chosen.size < 2 * len(jobs) else MOST_DOT_TOKENS,
        )
        return products[np.argsort(order)].reshape(*chosen.shape, -1)

    def each(self, x: Float32) -> Float32:
        return self(x, np.broadcast_to(np.arange(len(self._matrices)), x.shape[:2]))


_WHOLE_JOBS = [np.array([0, 0, tokens], np.int64) for tokens in range(TILE_FROM)]


def _blocks(matrix: Tensor, first_output: int) -> Int64:
    tops = np.arange(0, matrix.shape[0], BLOCK_ROWS)
    table = np.zeros((len(tops), BLOCK_FIELDS), np.int64)
    for field, array in enumerate(matrix.arrays):
        table[:, field] = array.ctypes.data + tops * array.strides[0]
        array.reshape(-1)[
            :: mmap.PAGESIZE // array.itemsize
        ].max()  # Read the disk now, not in a step.
    table[:, ROW_COUNT] = np.minimum(matrix.shape[0] - tops, BLOCK_ROWS)
    table[:, FIRST_OUTPUT] = first_output + tops
    return table


def _aligned(count: int) -> Float32:
    """Scratch that starts on a cache line, so that no vector load touches two."""
    floats = np.empty(count + LANES, np.float32)
    return floats[-floats.ctypes.data // 4 % LANES :]
