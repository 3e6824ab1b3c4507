"""GGUF's blocks as vectors of float32. `checkpoints/blocks.py` says the same in NumPy."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from mlx_runner.checkpoints.blocks import BLOCK_TYPES
from mlx_runner.kernels.cpu.language import (
    BYTE,
    FLOAT,
    HALF,
    LANES,
    SHORT,
    WORD,
    Floats,
    Pointer,
    Value,
    constants,
    emit,
    where,
)

RUN = 2 * LANES  # The bytes that a K type spreads one run of codes over.


class Block:
    def __init__(self, start: Pointer, kind: str) -> None:
        self._start, self._kind, self._type = start, kind, BLOCK_TYPES[kind]

    def vectors(self, factors: Floats) -> Iterator[Value]:
        """The weights in order. `factors` is what `store_factors` wrote."""
        groups = self._type.weights // self._type.group_size
        codes, _ = DECODERS[self._kind]
        for index, vector in enumerate(codes(self)):
            group = index * LANES // self._type.group_size
            weights = vector.convert("sitofp", FLOAT) * factors[group]
            yield weights + factors[groups + group] if self._kind in BIASED else weights

    def store_factors(self, factors: Floats) -> None:
        """Each group's scale, then each group's bias."""
        offset = 0
        for vector in DECODERS[self._kind][1](self):
            factors[offset] = vector
            offset += vector.ir.type.count

    def at(self, field: str, offset: int = 0) -> Pointer:
        return self._start + (self._type.offset(field) + offset)

    def bytes(self, field: str, offset: int = 0, count: int = LANES) -> Value:
        return self.at(field, offset).read(BYTE, count)

    def words(self, field: str, offset: int = 0) -> Value:
        """Sixteen bytes, each in a lane as wide as a float."""
        return self.bytes(field, offset).convert("zext", WORD)

    def halves(self, field: str, count: int = 1) -> Value:
        return self.at(field).read(HALF, count).convert("fpext", FLOAT)


# Codes. Those of a type without biases are signed, and centred on zero.


def _eight_bits(block: Block) -> Iterator[Value]:
    return (block.bytes("codes", offset).convert("sext", WORD) for offset in (0, LANES))


def _four_bits(block: Block) -> Iterator[Value]:
    packed = block.words("low")
    return iter((packed & 15, packed >> 4))


def _five_bits(block: Block, zero: int = 0) -> Iterator[Value]:
    for half, codes in enumerate(_four_bits(block)):
        flags = block.at("high", 2 * half).read(SHORT)
        is_high = Value(emit().bitcast(flags.ir, ir.VectorType(ir.IntType(1), LANES)))
        yield where(is_high, codes, codes | -16) if zero else where(is_high, codes | 16, codes)


def _q4_k(block: Block) -> Iterator[Value]:
    for start in range(0, 128, RUN):
        packed = [block.words("low", start + offset) for offset in (0, LANES)]
        yield from (words & 15 for words in packed)
        yield from (words >> 4 for words in packed)


def _in_runs(low_bits: int, low_run: int, high_bits: int, zero: int) -> "Decoder":
    """Codes whose low and high bits lie apart. They are joined as bytes, 32 at a time."""

    def field(block: Block, name: str, bits: int, run: int, first: int, to_bit: int) -> Value:
        whole_runs, rest = divmod(first, run * 8 // bits)
        turn, within = divmod(rest, run)
        packed, shift = block.bytes(name, whole_runs * run + within, RUN), turn * bits - to_bit
        return (packed >> shift if shift >= 0 else packed << -shift) & (1 << bits) - 1 << to_bit

    def codes(block: Block) -> Iterator[Value]:
        for first in range(0, 256, RUN):
            joined = field(block, "low", low_bits, low_run, first, 0)
            if high_bits:
                joined |= field(block, "high", high_bits, RUN, first, low_bits)
            for lanes in (range(LANES), range(LANES, RUN)):
                yield (joined - zero).pick(lanes).convert("sext", WORD)

    return codes


# Factors


def _six_bit_factors(block: Block) -> Iterator[Value]:
    """Eight scales and eight minimums at once."""
    packed = block.at("scales").read(WORD, 4)  # The last word is not ours, and is not used.
    places = [(word, 8 * byte) for word in range(4) for byte in range(4)]
    low = packed.pick([(0, 2, 1, 2)[word] for word, _ in places])
    high = packed.pick([(0, 0, 1, 1)[word] for word, _ in places])
    low >>= constants([bit + (0, 0, 0, 4)[word] for word, bit in places])
    high >>= constants([bit + (0, 2, 0, 2)[word] for word, bit in places])
    steps = block.halves("step", 2)
    signed = steps.pick([0] * 8 + [3] * 8, -steps)
    yield (low & 15 | high & 48).convert("sitofp", FLOAT) * signed


def _q2_k_factors(block: Block) -> Iterator[Value]:
    packed, steps = block.words("scales"), block.halves("step", 2)
    yield (packed & 15).convert("sitofp", FLOAT) * steps.pick([0] * LANES)
    yield (packed >> 4).convert("sitofp", FLOAT) * (-steps).pick([1] * LANES)


def _q3_k_factors(block: Block) -> Iterator[Value]:
    packed, lanes = block.at("scales").read(WORD, 3), range(LANES)
    low = packed.pick([i % 8 // 4 for i in lanes]) >> constants(
        [i % 4 * 8 + i // 8 * 4 for i in lanes]
    )
    high = packed.pick([2] * LANES) >> constants([i % 4 * 8 + i // 4 * 2 for i in lanes])
    steps = (low & 15 | (high & 3) << 4) - 32
    yield steps.convert("sitofp", FLOAT) * block.halves("step").pick([0] * LANES)


def _q6_k_factors(block: Block) -> Iterator[Value]:
    steps = block.bytes("scales").convert("sext", WORD)
    yield steps.convert("sitofp", FLOAT) * block.halves("step").pick([0] * LANES)


def _scale(block: Block) -> Iterator[Value]:
    yield block.halves("scale")


def _scale_and_bias(block: Block) -> Iterator[Value]:
    yield block.halves("scale", 2)


Decoder = Callable[[Block], Iterator[Value]]

DECODERS: dict[str, tuple[Decoder, Decoder]] = {
    "Q4_0": (lambda block: (codes - 8 for codes in _four_bits(block)), _scale),
    "Q4_1": (_four_bits, _scale_and_bias),
    "Q5_0": (lambda block: _five_bits(block, zero=16), _scale),
    "Q5_1": (_five_bits, _scale_and_bias),
    "Q8_0": (_eight_bits, _scale),
    "Q2_K": (_in_runs(2, 32, 0, zero=0), _q2_k_factors),
    "Q3_K": (_in_runs(2, 32, 1, zero=4), _q3_k_factors),
    "Q4_K": (_q4_k, _six_bit_factors),
    "Q5_K": (_in_runs(4, 32, 1, zero=0), _six_bit_factors),
    "Q6_K": (_in_runs(4, 64, 2, zero=32), _q6_k_factors),
}
BIASED = ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")
