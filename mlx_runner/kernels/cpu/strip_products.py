"""Products with quantised weights, in integers.

The input is first rounded to signed bytes, with a scale for each run of 32. A run's part of a
product is then `sum(code * byte) * scale * input scale + bias * sum(input)`.

A few channels of a real model are far larger than the rest, and the scale that they force on their
runs causes most of the error. What rounding leaves of such a run is rounded and added too.

One kernel serves any number of tokens, so a token's result never depends on its company.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add

from mlx_runner.kernels.cpu.byte_dots import LARGEST_INPUT, byte_dots, code_offset
from mlx_runner.kernels.cpu.functions import largest, maximum, minimum, rint, total
from mlx_runner.kernels.cpu.kernel import kernel
from mlx_runner.kernels.cpu.language import (
    BYTE,
    FLOAT,
    INT,
    LANES,
    WORD,
    Floats,
    Ints,
    Pointer,
    Value,
    Variable,
    constants,
    integer,
    loop,
    vector_of,
    when,
)
from mlx_runner.kernels.cpu.products import BLOCK_ROWS, FIRST_OUTPUT, ROW_COUNT, find_task
from mlx_runner.kernels.cpu.strips import RUN, STRIP_ROWS, Form, Group, read_runs

# A rounded run takes the room of 13 floats: its 32 bytes, then these.
INPUT_SCALE, SUM, HALF_SUMS, EXCESS, ROUNDED_RUN = 8, 9, 10, 12, 13
OUTLIER = 2.5  # Times the token's usual scale. About one run in twelve passes it.

TOKENS_AT_ONCE = 64  # Their sums stay in the first-level cache, and their inputs in the second.
PREFETCH_BYTES = 2048


@kernel
def round_tokens(token: Value, x: Floats, tokens: Value, width: Value, out: Floats) -> None:
    """`out` is [2, run, token]: the rounded runs, and then what is left of those with outliers."""

    def halves_of(run: Value) -> list[Value]:
        return [x.load(token * width + run * RUN + offset) for offset in (0, LANES)]

    runs, bits = width // RUN, Variable(integer(0))
    for run in loop(runs):
        bits.value += _scale_for(halves_of(run)).convert("bitcast", WORD).convert("zext", INT)
    # A float's bits are close to its logarithm, so this is a geometric mean.
    usual = (bits.value // runs).convert("trunc", WORD).convert("bitcast", FLOAT)

    for run in loop(runs):
        rounded = out + (run * tokens + token) * ROUNDED_RUN
        rest = _round(halves_of(run), rounded)
        rounded[EXCESS] = rounded[INPUT_SCALE] - OUTLIER * usual
        with when(rounded[EXCESS] > 0.0):
            _round(rest, rounded + runs * tokens * ROUNDED_RUN)


def _scale_for(halves: Sequence[Value]) -> Value:
    # Compared as integers, a NaN is the largest of all, and so lives on in the scale.
    sizes = [half.view(WORD) & 0x7FFFFFFF for half in halves]
    return maximum(largest(maximum(*sizes)).convert("bitcast", FLOAT) / LARGEST_INPUT, 1e-30)


def _round(halves: Sequence[Value], rounded: Floats) -> list[Value]:
    """Returns what the rounding has left out."""
    scale = _scale_for(halves)
    steps = [rint(half * (1.0 / scale)) for half in halves]
    sums = [total(half) * scale for half in steps]
    rounded[0] = steps[0].pick(range(RUN), steps[1]).convert("fptosi", BYTE)
    rounded[INPUT_SCALE] = vector_of([scale, sums[0] + sums[1], *sums])
    return [half - whole * scale for half, whole in zip(halves, steps, strict=True)]


@kernel
def strip_products(
    task: Value,
    blocks: Ints,
    blocks_per_matrix: Value,
    jobs: Ints,
    x: Floats,
    tokens: Value,
    width: Value,
    out: Floats,
    outputs: Value,
    *,
    form: Form,
    rounded: bool,
    alone: bool,
) -> None:
    """`x` is from `round_tokens` if `rounded`. `alone` says that each job has just one token."""
    block, start, end = find_task(task, blocks, blocks_per_matrix, jobs)
    row_count = block[ROW_COUNT]
    sums = Floats.on_stack(TOKENS_AT_ONCE * BLOCK_ROWS)

    for first in loop(end, start=start, step=TOKENS_AT_ONCE):
        count = integer(1) if alone else minimum(end - first, TOKENS_AT_ONCE)
        for top in loop(row_count, step=STRIP_ROWS):
            for token in loop(count):
                sums[token * BLOCK_ROWS + top] = constants([0] * STRIP_ROWS).view(FLOAT)
            strip = _strip_at(block, top, form, width)
            for run, groups in read_runs(strip, form, width, PREFETCH_BYTES):
                for token in loop(count):
                    running = sums + (token * BLOCK_ROWS + top)
                    before = running.read(FLOAT, STRIP_ROWS)
                    if rounded:
                        inputs = x + (run * tokens + first + token) * ROUNDED_RUN
                        running[0] = _add_rounded(before, groups, inputs, form.bits)
                        with when(inputs[EXCESS] > 0.0):
                            rest = inputs + width // RUN * tokens * ROUNDED_RUN
                            before = running.read(FLOAT, STRIP_ROWS)
                            running[0] = _add_rounded(before, groups, rest, form.bits)
                    else:
                        inputs = x + ((first + token) * width + run * RUN)
                        running[0] = _add_exact(before, groups, inputs)
        for token in loop(count):
            row = out + ((first + token) * outputs + block[FIRST_OUTPUT])
            row.copy_from(sums + token * BLOCK_ROWS, row_count)


@kernel
def strip_rows(
    task: Value, block: Ints, indices: Ints, width: Value, out: Floats, *, form: Form
) -> None:
    lane = indices[task] % STRIP_ROWS
    lanes = Floats.on_stack(STRIP_ROWS)
    for run, groups in read_runs(_strip_at(block, indices[task] - lane, form, width), form, width):
        for column, weights in enumerate(w for group in groups for w in group.weights()):
            lanes[0] = weights
            out[task * width + run * RUN + column] = lanes[lane]


def _strip_at(block: Ints, row: Value, form: Form, width: Value) -> Pointer:
    return Pointer.at(block[0]) + row * (width // form.weights) * form.row_bytes(form.weights)


def _add_rounded(running: Value, groups: Sequence[Group], inputs: Floats, bits: int) -> Value:
    for index, (quads, scale, bias) in enumerate(groups):
        words = [(inputs + (index * len(quads) + i)).read(WORD) for i in range(len(quads))]
        dots = byte_dots(quads, [word.spread(STRIP_ROWS) for word in words], bits)
        if offset := code_offset(bits):
            bias += scale * float(offset)
        running += dots.convert("sitofp", FLOAT) * inputs[INPUT_SCALE] * scale
        running += bias * inputs[SUM if len(groups) == 1 else HALF_SUMS + index]
    return running


def _add_exact(running: Value, groups: Sequence[Group], inputs: Floats) -> Value:
    weights = [vector for group in groups for vector in group.weights()]
    products = [vector * inputs[column] for column, vector in enumerate(weights)]
    return running + reduce(add, (reduce(add, products[chain::4]) for chain in range(4)))
