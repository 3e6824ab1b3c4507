"""Stored weights as vectors of float32, decoded in registers on their way to a product."""

from collections.abc import Iterator

from mlx_runner.checkpoints.blocks import BLOCK_TYPES
from mlx_runner.checkpoints.tensor import Encoding
from mlx_runner.kernels.cpu.blocks import Block
from mlx_runner.kernels.cpu.language import (
    BYTE,
    FLOAT,
    HALF,
    LANES,
    SHORT,
    WORD,
    Floats,
    Ints,
    Pointer,
    Value,
    constants,
    integer,
    loop,
    padded,
    vectors,
)

CACHE_LINE = 64
FLOAT_ELEMENTS = {"float32": (FLOAT, 4), "float16": (HALF, 2), "bfloat16": (SHORT, 2)}


class Row:
    """One row of a matrix, whose arrays start at `addresses`."""

    def __init__(self, addresses: Ints, index: Value, encoding: Encoding, width: int) -> None:
        self.encoding = encoding
        self.element, self.itemsize = FLOAT_ELEMENTS[encoding.dtype]
        self.bits = encoding.bits or 8 * self.itemsize
        self.nbytes = width * self.bits // 8
        self.weights = Pointer.at(addresses[0]) + index * self.nbytes
        if encoding.quantized:
            groups = width // encoding.group_size
            starts = [Pointer.at(addresses[i]) + index * (groups * self.itemsize) for i in (1, 2)]
            self.scales, self.biases = (self._widen_all(start, groups) for start in starts)

    def decode(self, column: Value, count: int) -> Iterator[tuple[Value, int, Value]]:
        """(column, lanes, vector) for a span that `spans` gave."""
        stored = self.weights + column * self.bits // 8
        if self.encoding.quantized:
            group = column // self.encoding.group_size
            scale, bias = self.scales[group], self.biases[group]
        for offset in range(0, count, LANES):
            lanes = min(LANES, count - offset)
            here = stored + offset * self.bits // 8
            if self.encoding.quantized:
                vector = _codes(here, self.bits).convert("sitofp", FLOAT) * scale + bias
            else:
                vector = self._widen(padded(here.read(self.element, lanes)))
            yield column + offset, lanes, vector

    def prefetch(self, column: Value, count: int, distance: int) -> None:
        """Ask for the bytes that lie ahead of a span. The processor's own guess stops at pages."""
        ahead = self.weights + column * self.bits // 8 + distance
        for offset in range(0, count * self.bits // 8, CACHE_LINE):
            (ahead + offset).prefetch()

    def _widen_all(self, stored: Pointer, count: int) -> Floats:
        floats = Floats.on_stack(count + LANES)
        (stored + 2 * CACHE_LINE).prefetch()
        for offset, lanes in vectors(count):
            vector = (stored + offset * self.itemsize).read(self.element, lanes)
            floats.store(offset, self._widen(padded(vector)))
        return floats

    def _widen(self, stored: Value) -> Value:
        if self.element is SHORT:  # bfloat16 is the upper half of a float32.
            return (stored.convert("zext", WORD) << 16).convert("bitcast", FLOAT)
        return stored.convert("fpext", FLOAT)


class BlockRow:
    """The same for a row of GGUF's blocks, in which a span is a block."""

    def __init__(self, addresses: Ints, index: Value, encoding: Encoding, width: int) -> None:
        self.kind, self.type = encoding.blocks, BLOCK_TYPES[encoding.blocks]
        self.nbytes = width // self.type.weights * self.type.nbytes
        self.blocks = Pointer.at(addresses[0]) + index * self.nbytes
        self.factors = Floats.on_stack(2 * LANES)

    def decode(self, column: Value, count: int) -> Iterator[tuple[Value, int, Value]]:
        block = Block(self._block_at(column), self.kind)
        block.store_factors(self.factors)
        if self.type.weights > self.type.group_size:
            # A load spreads a factor over the lanes for free. Without this, LLVM would hold them
            # in registers, shuffle them, and interleave the rows until it runs out of registers.
            self.factors.fence()
        for index, vector in enumerate(block.vectors(self.factors)):
            yield column + index * LANES, LANES, vector

    def prefetch(self, column: Value, count: int, distance: int) -> None:
        for offset in range(0, self.type.nbytes, CACHE_LINE):
            (self._block_at(column) + (distance + offset)).prefetch()

    def _block_at(self, column: Value) -> Pointer:
        return self.blocks + column // self.type.weights * self.type.nbytes


def row_of(addresses: Ints, index: Value, encoding: Encoding, width: int) -> Row | BlockRow:
    return (BlockRow if encoding.blocks else Row)(addresses, index, encoding, width)


def spans(encoding: Encoding, count: int, start: Value | int = 0) -> Iterator[tuple[Value, int]]:
    """(column, count) of the pieces that a row is decoded in: whole ones, then the rest."""
    span = encoding.group_size or 2 * LANES
    whole = count - count % span
    for offset in loop(whole, step=span):
        yield offset + start, span
    if whole < count:
        yield integer(whole) + start, count - whole


def _codes(stored: Pointer, bits: int) -> Value:
    """Sixteen codes from a stream of bits, lowest first."""
    if bits == 8:
        return stored.read(BYTE, LANES).convert("zext", WORD)
    starts = [lane * bits for lane in range(LANES)]
    if bits in (2, 4):
        words = stored.read(WORD, bits // 2).pick([start // 32 for start in starts])
        shifts = [start % 32 for start in starts]
    else:  # A code may straddle two bytes, so each lane takes both.
        packed = padded(stored.read(BYTE, 2 * bits))
        low, high = (
            packed.pick([start // 8 + step for start in starts]).convert("zext", WORD)
            for step in (0, 1)
        )
        words, shifts = low | high << 8, [start % 8 for start in starts]
    return words >> constants(shifts) & (1 << bits) - 1
