"""Dot products of bytes: the one place where kernels name a processor's own instructions.

A *quad* is a vector of 32-bit words, each of which holds four bytes. `byte_dots` multiplies
unsigned codes by signed inputs, byte for byte, and adds up all that falls in the same lane.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

from llvmlite import ir

from mlx_runner.kernels.cpu.compiler import HOST
from mlx_runner.kernels.cpu.language import BYTE, SHORT, WORD, Value, call, constants

Quads = Sequence[Value]

EACH_BYTE = 0x01010101  # Times a byte, it puts that byte in all four places of a word.
LARGEST_INPUT = 127


def _avx512(codes: Quads, inputs: Quads, bits: int) -> Value:
    total = constants([0] * 16)
    for code, x in zip(codes, inputs, strict=True):
        total = _call("x86.avx512.vpdpbusd.512", WORD, total, code.view(BYTE), x.view(BYTE))
    return total


def _avx2(codes: Quads, inputs: Quads, bits: int) -> Value:
    """Its instruction adds pairs of products in 16 bits, so only small codes can go in."""
    if bits == 8:
        low, high = ([code >> shift & 15 * EACH_BYTE for code in codes] for shift in (0, 4))
        return _avx2(low, inputs, 4) + (_avx2(high, inputs, 4) << 4)
    pairs = [
        _call("x86.avx2.pmadd.ub.sw", SHORT, code.view(BYTE), x.view(BYTE))
        for code, x in zip(codes, inputs, strict=True)
    ]
    fitting = (1 << 15) // (2 * LARGEST_INPUT << bits)
    sums = [reduce(add, pairs[at : at + fitting]) for at in range(0, len(pairs), fitting)]
    ones = constants([1] * 16).convert("trunc", SHORT)
    return reduce(add, (_call("x86.avx2.pmadd.wd", WORD, pair_sum, ones) for pair_sum in sums))


def _neon(codes: Quads, inputs: Quads, bits: int) -> Value:
    """Its instruction takes both sides as signed. See `code_offset`."""
    halves = []
    for lanes in (range(4), range(4, 8)):
        total = constants([0] * 4)
        for code, x in zip(codes, inputs, strict=True):
            signed = code ^ code_offset(bits) * EACH_BYTE
            operands = (quad.pick(lanes).view(BYTE) for quad in (signed, x))
            total = _call("aarch64.neon.sdot.v4i32.v16i8", WORD, total, *operands)
        halves.append(total)
    return halves[0].pick(range(8), halves[1])


def _anywhere(codes: Quads, inputs: Quads, bits: int) -> Value:
    products = (
        (code >> shift & 255) * (x >> shift).convert("trunc", BYTE).convert("sext", WORD)
        for code, x in zip(codes, inputs, strict=True)
        for shift in (0, 8, 16, 24)
    )
    return reduce(add, products)


def _call(intrinsic: str, element: Any, *operands: Value) -> Value:
    """The result is a vector of `element`s, as large as the operands."""
    given = operands[0].ir.type
    result = ir.VectorType(element, given.count * given.element.width // element.width)
    return Value(call(f"llvm.{intrinsic}", result, *(operand.ir for operand in operands)))


def code_offset(bits: int) -> int:
    """What `byte_dots` takes off each code before it multiplies."""
    return 128 if bits == 8 and byte_dots is _neon else 0


_BY_FEATURE = {"avx512vnni": _avx512, "avx2": _avx2, "dotprod": _neon}

byte_dots: Callable[[Quads, Quads, int], Value] = next(
    (dots for feature, dots in _BY_FEATURE.items() if HOST.has(feature)), _anywhere
)
QUAD_LANES = 16 if byte_dots is _avx512 else 8
