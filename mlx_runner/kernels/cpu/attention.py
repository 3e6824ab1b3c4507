"""Causal attention that never holds more than one block of scores.

Both kernels walk the history in blocks and keep a running softmax: the largest score so far, the
sum of weights relative to it, and the weighted values. A new maximum scales the other two down.

They add in the same order and give the same bits. Otherwise a reply could depend on how its tokens
were grouped into steps, since rounding a product's inputs magnifies the least difference.
"""

import math
from functools import reduce

from mlx_runner.kernels.cpu.functions import (
    TILE_ROWS,
    TILE_TOKENS,
    TILE_VECTORS,
    add_outer_products,
    clear,
    exp,
    first_lane,
    largest,
    maximum,
    minimum,
    transpose_four,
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
MOST_FEW = 12  # Tokens. With more, a tile is faster.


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
    tokens: Value,
    *,
    heads: int,
    kv_heads: int,
    size: int,
    value_stride: int,
    value_size: int,
    scale: float,
) -> None:
    """A few heads of all the tokens per task. Keys lie across the lanes, and then a value does."""
    sharing = sharing_heads(heads, kv_heads)
    first_head, length = task * sharing, start + tokens
    kv_head = first_head // (heads // kv_heads)
    keys += kv_head * capacity * size
    values += kv_head * capacity * value_stride
    turned = Floats.on_stack(size * KEY_BLOCK)
    scores = [Floats.on_stack(KEY_BLOCK) for _ in range(sharing)]
    peaks, weight_sums = (Floats.on_stack(MOST_FEW * sharing) for _ in range(2))
    parts = range(0, KEY_BLOCK, LANES)

    def rows_of(array: Floats, token: Value, width: int) -> list[Floats]:
        return [array + (token * heads + first_head + head) * width for head in range(sharing)]

    def score(token: Value, top: Value) -> None:
        together = len(parts) if sharing * len(parts) <= TILE_ROWS * TILE_VECTORS else 1
        for part in loop(KEY_BLOCK, step=together * LANES):
            dots = zeros(sharing, together)
            for column in loop(size, step=size % 2 or 2):
                for at in (column + i for i in range(size % 2 or 2)):
                    lanes_of_keys = [
                        turned.load(at * KEY_BLOCK + part + i * LANES) for i in range(together)
                    ]
                    for query, head_dots in zip(rows_of(queries, token, size), dots, strict=True):
                        for vector, dot in zip(lanes_of_keys, head_dots, strict=True):
                            dot.value += vector * query[at]
            for i in range(together):
                places = constants(range(LANES)) + (top + part + i * LANES).convert("trunc", WORD)
                is_future = places > (start + token).convert("trunc", WORD)
                for head_scores, head_dots in zip(scores, dots, strict=True):
                    scaled = where(is_future, HIDDEN, head_dots[i].value * scale)
                    head_scores.store(part + i * LANES, scaled)

    def weigh(head_scores: Floats, slot: Value) -> Value:
        """Turn scores into weights. Returns the factor for all that came before."""
        block = [head_scores.load(part) for part in parts]
        peak = maximum(peaks[slot], largest(reduce(maximum, block)))
        shrink = exp(filled(peaks[slot] - peak))
        for part, vector in zip(parts, block, strict=True):
            head_scores.store(part, exp(vector - peak))
        peaks[slot] = peak
        return shrink

    def add_values(token: Value, top: Value, count: Value, shrinks: list[Value]) -> None:
        results = rows_of(out, token, value_size)
        for column, lanes in vectors(value_size):
            sums = [
                Variable(r.load(column, lanes) * f) for r, f in zip(results, shrinks, strict=True)
            ]
            for key in loop(count):
                vector = values.load((top + key) * value_stride + column, lanes)
                for head_scores, running in zip(scores, sums, strict=True):
                    running.value += head_scores[key] * vector
            for result, running in zip(results, sums, strict=True):
                result.store(column, running.value, lanes)

    def add_weights(token: Value, count: Value, shrinks: list[Value]) -> None:
        slots = [token * sharing + head for head in range(sharing)]
        sums = [
            Variable(weight_sums[s] * first_lane(f)) for s, f in zip(slots, shrinks, strict=True)
        ]
        for key in loop(count):
            for head_scores, running in zip(scores, sums, strict=True):
                running.value += head_scores[key]
        for slot, running in zip(slots, sums, strict=True):
            weight_sums[slot] = running.value

    for token in loop(tokens):
        for head, result in enumerate(rows_of(out, token, value_size)):
            peaks[token * sharing + head] = first_lane(filled(HIDDEN))
            weight_sums[token * sharing + head] = first_lane(filled(0.0))
            for column, lanes in vectors(value_size):
                result.store(column, filled(0.0), lanes)

    for top in loop(length, step=KEY_BLOCK):
        for part in loop(KEY_BLOCK, step=LANES):
            rows = [keys + minimum(top + part + lane, length - 1) * size for lane in range(LANES)]
            for column, columns in vectors(size, 4):
                (keys + ((top + part + KEY_BLOCK) * size + column * LANES)).prefetch(256)
                (values + ((top + part) * value_stride + column * LANES)).prefetch(256)
                for i, vector in enumerate(transpose_four(rows, column, columns)):
                    turned.store((column + i) * KEY_BLOCK + part, vector)
        for token in loop(tokens):
            count = minimum(start + token + 1 - top, KEY_BLOCK)
            score(token, top)
            shrinks = [weigh(own, token * sharing + head) for head, own in enumerate(scores)]
            add_weights(token, count, shrinks)
            add_values(token, top, count, shrinks)

    for token in loop(tokens):
        for head, result in enumerate(rows_of(out, token, value_size)):
            share = 1.0 / weight_sums[token * sharing + head]
            for column, lanes in vectors(value_size):
                result.store(column, result.load(column, lanes) * share, lanes)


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
