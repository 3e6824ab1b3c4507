"""Weights stored as floats of any size, widened in registers on their way to a product."""

from collections.abc import Iterator

from mlx_runner.kernels.cpu.language import (
    FLOAT,
    HALF,
    LANES,
    SHORT,
    WORD,
    Ints,
    Pointer,
    Value,
    integer,
    loop,
    padded,
)

FLOAT_ELEMENTS = {"float32": (FLOAT, 4), "float16": (HALF, 2), "bfloat16": (SHORT, 2)}
SPAN = 2 * LANES


class Row:
    """One row of a block of a matrix."""

    def __init__(self, block: Ints, index: Value, dtype: str, width: int) -> None:
        self.element, self.itemsize = FLOAT_ELEMENTS[dtype]
        self.nbytes = width * self.itemsize
        self.weights = Pointer.at(block[0]) + index * self.nbytes

    def decode(self, start: Value, count: int) -> Iterator[tuple[Value, int, Value]]:
        """(column, lanes, vector) for a span that `spans` gave."""
        for offset in range(0, count, LANES):
            column, lanes = start + offset, min(LANES, count - offset)
            stored = (self.weights + column * self.itemsize).read(self.element, lanes)
            yield column, lanes, widen(padded(stored))

    def prefetch(self, start: Value, count: int, distance: int) -> None:
        """Ask for the bytes that lie ahead of a span. The processor's own guess stops at pages."""
        (self.weights + start * self.itemsize + distance).prefetch(count * self.itemsize)


def widen(stored: Value) -> Value:
    if stored.ir.type.element == SHORT:  # bfloat16 is the upper half of a float32.
        return (stored.convert("zext", WORD) << 16).convert("bitcast", FLOAT)
    return stored.convert("fpext", FLOAT)


def spans(count: int, start: Value | int = 0) -> Iterator[tuple[Value, int]]:
    """(column, count) of the pieces that a row is decoded in: whole ones, then the rest."""
    whole = count - count % SPAN
    for offset in loop(whole, step=SPAN):
        yield offset + start, SPAN
    if whole < count:
        yield integer(whole) + start, count - whole
