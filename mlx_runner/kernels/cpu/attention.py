"""Causal attention that never holds more than one block of scores.

Both kernels walk the history in blocks and keep a running softmax: the largest score so far, the
sum of weights relative to it, and the weighted values. A new maximum scales the other two down.
"""

import math

from mlx_runner.kernels.cpu.functions import (
    TILE_ROWS,
    TILE_TOKENS,
    add_outer_products,
    clear,
    exp,
    largest,
    maximum,
    minimum,
    total,
    zeros,
)
from mlx_runner.kernels.cpu.kernel import kernel
from mlx_runner.kernels.cpu.language import (
    LANES,
    WORD,
    Floats,
    Value,
    Variable,
    constants,
    filled,
    integer,
    loop,
    vectors,
    where,
)
from mlx_runner.kernels.cpu.products import empty_tile, fill_tile

KEY_BLOCK = 48
HIDDEN = -1e30  # The score of a key that a query may not see.
MOST_SHARING_HEADS = 4


def sharing_heads(heads: int, kv_heads: int) -> int:
    """How many query heads `attend_few` serves with one read of their keys and values."""
    return max(n for n in range(1, MOST_SHARING_HEADS + 1) if heads // kv_heads % n == 0)


@kernel
def attend_few(
    task: Value,
    queries: Floats,
    keys: Floats,
    values: Floats,
    out: Floats,
    start: Value,
    capacity: Value,
    *,
    heads: int,
    kv_heads: int,
    size: int,
    value_stride: int,
    value_size: int,
    scale: float,
) -> None:
    """One token and a few heads per task, with a head's dimensions across the lanes."""
    sharing = sharing_heads(heads, kv_heads)
    first = task * sharing  # Among all the heads of all the tokens.
    length = start + first // heads + 1
    kv_head = first % heads // (heads // kv_heads)
    keys += kv_head * capacity * size
    values += kv_head * capacity * value_stride
    own_queries = [queries + (first + head) * size for head in range(sharing)]
    scores = [Floats.on_stack(KEY_BLOCK) for _ in range(sharing)]
    results = [Floats.on_stack(value_size + LANES) for _ in range(sharing)]
    peaks = [Variable(filled(HIDDEN)) for _ in range(sharing)]
    (weight_sums,) = zeros(1, sharing)
    for result in results:
        clear(result, value_size)

    for top in loop(length, step=KEY_BLOCK):
        count = minimum(length - top, KEY_BLOCK)
        for head_scores in scores:
            for offset in range(0, KEY_BLOCK, LANES):
                head_scores.store(offset, filled(HIDDEN))
        for key in loop(count):
            (dots,) = zeros(1, sharing)
            for column, lanes in vectors(size):
                (keys + ((top + key + KEY_BLOCK) * size + column)).prefetch()
                (values + ((top + key) * value_stride + column)).prefetch()
                vector = keys.load((top + key) * size + column, lanes)
                for query, dot in zip(own_queries, dots, strict=True):
                    dot.value += vector * query.load(column, lanes)
            for head_scores, dot in zip(scores, dots, strict=True):
                head_scores[key] = total(dot.value) * scale

        shrinks = []
        for head_scores, peak, weight_sum in zip(scores, peaks, weight_sums, strict=True):
            block = [head_scores.load(offset) for offset in range(0, KEY_BLOCK, LANES)]
            new_peak = peak.value
            for vector in block:
                new_peak = maximum(new_peak, vector)
            new_peak = filled(largest(new_peak))
            shrinks.append(exp(peak.value - new_peak))
            peak.value = new_peak
            weight_sum.value *= shrinks[-1]
            for index, vector in enumerate(block):
                weights = exp(vector - new_peak)
                head_scores.store(index * LANES, weights)
                weight_sum.value += weights

        for column, lanes in vectors(value_size):
            sums = [
                Variable(result.load(column) * shrink)
                for result, shrink in zip(results, shrinks, strict=True)
            ]
            for key in loop(count):
                vector = values.load((top + key) * value_stride + column, lanes)
                for head_scores, running in zip(scores, sums, strict=True):
                    running.value += head_scores[key] * vector
            for result, running in zip(results, sums, strict=True):
                result.store(column, running.value)

    for head, (result, weight_sum) in enumerate(zip(results, weight_sums, strict=True)):
        share = 1.0 / total(weight_sum.value)
        for column, lanes in vectors(value_size):
            out.store((first + head) * value_size + column, result.load(column) * share, lanes)


@kernel
def attend_tiled(
    task: Value,
    queries: Floats,
    keys: Floats,
    values: Floats,
    out: Floats,
    start: Value,
    capacity: Value,
    tokens: Value,
    *,
    heads: int,
    kv_heads: int,
    size: int,
    value_stride: int,
    value_size: int,
    scale: float,
) -> None:
    """One head and a tile of tokens per task, with the tokens across the lanes."""
    tiles = (tokens + TILE_TOKENS - 1) // TILE_TOKENS
    head, first = task // tiles, task % tiles * TILE_TOKENS  # A head's history stays in the cache.
    length = minimum(start + minimum(first + TILE_TOKENS, tokens), capacity)
    kv_head = head // (heads // kv_heads)
    keys += kv_head * capacity * size
    values += kv_head * capacity * value_stride
    padded_size = math.ceil(value_size / LANES) * LANES
    tile = Floats.on_stack(size * TILE_TOKENS)
    scores = Floats.on_stack(KEY_BLOCK * TILE_TOKENS)
    result = Floats.on_stack(padded_size * TILE_TOKENS)
    parts = range(0, TILE_TOKENS, LANES)
    peaks = [Variable(filled(HIDDEN)) for _ in parts]
    (weight_sums,) = zeros(1, len(parts))
    fill_tile(tile, queries + head * size, first, tokens, heads * size, size)
    clear(result, padded_size * TILE_TOKENS)

    def scale_result(part: int, factor: Value) -> None:
        for offset in loop(value_size * TILE_TOKENS, start=part, step=TILE_TOKENS):
            result.store(offset, result.load(offset) * factor)

    def add_values(top: Value, count: Value, column: Value, columns: int) -> None:
        rows = [values + (top * value_stride + column + i) for i in range(columns)]
        add_outer_products(result + column * TILE_TOKENS, rows, value_stride, scores, count)

    for top in loop(length, step=KEY_BLOCK):
        count = minimum(length - top, KEY_BLOCK)
        clear(scores, KEY_BLOCK * TILE_TOKENS)
        for key in loop(count, step=TILE_ROWS):
            rows = [keys + minimum(top + key + i, length - 1) * size for i in range(TILE_ROWS)]
            add_outer_products(scores + key * TILE_TOKENS, rows, 1, tile, size)

        for part, peak, weight_sum in zip(parts, peaks, weight_sums, strict=True):
            positions = constants(range(part, part + LANES)) + (start + first).convert(
                "trunc", WORD
            )
            old_peak = peak.value
            for key in loop(count):
                is_future = positions < (top + key).convert("trunc", WORD)
                score = where(is_future, HIDDEN, scores.load(key * TILE_TOKENS + part) * scale)
                scores.store(key * TILE_TOKENS + part, score)
                peak.value = maximum(peak.value, score)
            shrink = exp(old_peak - peak.value)
            scale_result(part, shrink)
            weight_sum.value *= shrink
            for key in loop(count):
                weights = exp(scores.load(key * TILE_TOKENS + part) - peak.value)
                scores.store(key * TILE_TOKENS + part, weights)
                weight_sum.value += weights

        whole = value_size - value_size % TILE_ROWS
        for column in loop(whole, step=TILE_ROWS):
            add_values(top, count, column, TILE_ROWS)
        add_values(top, count, integer(whole), value_size - whole)

    for part, weight_sum in zip(parts, weight_sums, strict=True):
        scale_result(part, 1.0 / weight_sum.value)
    rows_out = out + (first * heads + head) * value_size
    empty_tile(
        rows_out, heads * value_size, tokens - first, result, integer(value_size), padded_size
    )
