"""GGUF's blocks in the affine form that MLX's kernels multiply by."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.blocks import BLOCK_TYPES, Unpacked
from mlx_runner.checkpoints.mapping import release
from mlx_runner.checkpoints.tensor import Encoding, Tensor, pack_codes

GROUP_SIZE = 32  # The smallest that MLX has.
WEIGHTS_AT_ONCE = 1 << 20  # Few enough that the temporaries stay in the processor's cache.
MOST_THREADS = 8


def affine_form(encoding: Encoding) -> Encoding:
    if not encoding.blocks:
        return encoding
    kind = BLOCK_TYPES[encoding.blocks]
    if kind.group_size < GROUP_SIZE:  # Two groups must share a scale, so the codes get finer.
        return Encoding("float16", 6 if kind.bits < 6 else 8, GROUP_SIZE)
    # A K type's scale is a float16 times six bits, which only a float32 holds exactly.
    return Encoding("float32" if kind.weights > GROUP_SIZE else "float16", kind.bits, GROUP_SIZE)


def affine_bytes(tensor: Tensor) -> int:
    if not tensor.encoding.blocks:
        return tensor.nbytes
    form, groups = affine_form(tensor.encoding), int(np.prod(tensor.shape)) // GROUP_SIZE
    return groups * (GROUP_SIZE * form.bits // 8 + 2 * np.dtype(form.dtype).itemsize)


def repack(matrices: Sequence[Tensor], into: Sequence[NDArray[Any]]) -> None:
    """Fill the codes, scales and biases of the matrices' rows, which follow one another."""
    rows_at_once = max(1, WEIGHTS_AT_ONCE // matrices[0].shape[1])
    pieces, tops = [], [0]
    for matrix in matrices:
        for first in range(0, matrix.shape[0], rows_at_once):
            pieces.append(matrix[first : first + rows_at_once])
            tops.append(tops[-1] + pieces[-1].shape[0])

    def fill(piece: Tensor, top: int) -> None:
        with np.errstate(all="ignore"):  # A damaged scale is caught once, in the logits.
            for target, array in zip(into, _repacked(piece), strict=True):
                target[top : top + piece.shape[0]] = array.reshape(piece.shape[0], -1)
        release(piece.arrays[0])

    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as pool:
        list(pool.map(fill, pieces, tops))


def _repacked(piece: Tensor) -> tuple[NDArray[Any], ...]:
    kind, form = BLOCK_TYPES[piece.encoding.blocks], affine_form(piece.encoding)
    unpacked = kind.unpack(piece.arrays[0])
    if kind.group_size < GROUP_SIZE:
        unpacked = _in_pairs(unpacked, (1 << kind.bits) - 1, (1 << form.bits) - 1)
    codes, scales, biases = unpacked
    return pack_codes(codes.reshape(-1), form.bits), scales, biases


def _in_pairs(groups: Unpacked, top: int, new_top: int) -> Unpacked:
    """One scale for every two groups, with codes up to `new_top` that span both.

    The new steps divide the old evenly, so a group that spans its partner keeps its very values.
    """
    scales, biases = groups.scales.reshape(-1, 2).T, groups.biases.reshape(-1, 2).T
    ends = biases + top * scales
    least, most = np.minimum(biases, ends).min(axis=0), np.maximum(biases, ends).max(axis=0)
    new_biases = least.astype(np.float16).astype(np.float32)
    new_scales = ((most - least) / (new_top - new_top % top)).astype(np.float16).astype(np.float32)
    per_step = 1 / np.where(new_scales > 0, new_scales, np.float32(np.inf))

    codes = groups.codes.astype(np.float32).reshape(-1, GROUP_SIZE // 2)
    codes *= (scales * per_step).T.reshape(-1, 1)
    codes += ((biases - new_biases) * per_step + 0.5).T.reshape(-1, 1)  # The cast rounds down.
    return Unpacked(codes.clip(0, new_top, out=codes).astype(np.uint8), new_scales, new_biases)
