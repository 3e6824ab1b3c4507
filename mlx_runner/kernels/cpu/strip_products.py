"""Products with quantised weights, in integers.

The input is first rounded to signed bytes, with a scale for each run of 32. A run's part of a
product is then `sum(code * byte) * scale * input scale + bias * sum(input)`.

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
    LANES,
    WORD,
    Floats,
    Ints,
    Pointer,
    Value,
    constants,
    integer,
    loop,
    vector_of,
)
from mlx_runner.kernels.cpu.products import BLOCK_ROWS, FIRST_OUTPUT, ROW_COUNT, find_task
from mlx_runner.kernels.cpu.strips import RUN, STRIP_ROWS, Form, Group, read_runs

# A rounded run takes the room of 12 floats: its 32 bytes, then these. Runs lie as [run, token].
INPUT_SCALE, SUM, HALF_SUMS, ROUNDED_RUN = 8, 9, 10, 12

TOKENS_AT_ONCE = 64  # Their sums stay in the first-level cache, and their inputs in the second.
PREFETCH_BYTES = 2048


@kernel
def round_tokens(token: Value, x: Floats, tokens: Value, width: Value, out: Floats) -> None:
    for run in loop(width // RUN):
        halves = [x.load(token * width + run * RUN + offset) for offset in (0, LANES)]
        # Compared as integers, a NaN is the largest of all, and so lives on in the scale.
        sizes = [half.view(WORD) & 0x7FFFFFFF for half in halves]
        scale = maximum(largest(maximum(*sizes)).convert("bitcast", FLOAT) / LARGEST_INPUT, 1e-30)
        steps = [rint(half * (1.0 / scale)) for half in halves]
        sums = [total(half) * scale for half in steps]
        rounded = out + (run * tokens + token) * ROUNDED_RUN
        rounded[0] = steps[0].pick(range(RUN), steps[1]).convert("fptosi", BYTE)
        rounded[INPUT_SCALE] = vector_of([scale, sums[0] + sums[1], *sums])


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
