"""Kernels that treat each token by itself. A task is a token."""

from mlx_runner.kernels.cpu import functions
from mlx_runner.kernels.cpu.kernel import kernel
from mlx_runner.kernels.cpu.language import Floats, Value, Variable, filled, loop, vectors


@kernel
def rms_norm(
    token: Value, x: Floats, weight: Floats, out: Floats, *, width: int, size: int, eps: float
) -> None:
    for start in loop((token + 1) * width, start=token * width, step=size):
        squares = Variable(filled(0.0))
        for column, lanes in vectors(size):
            vector = x.load(start + column, lanes)
            squares.value += vector * vector
        scale = 1.0 / functions.sqrt(functions.total(squares.value) / size + eps)
        for column, lanes in vectors(size):
            scaled = x.load(start + column, lanes) * scale * weight.load(column, lanes)
            out.store(start + column, scaled, lanes)


@kernel
def sigmoid(token: Value, x: Floats, out: Floats, *, width: int) -> None:
    for column, lanes in vectors(width):
        at = token * width + column
        out.store(at, functions.sigmoid(x.load(at, lanes)), lanes)


@kernel
def swiglu(token: Value, gate: Floats, up: Floats, out: Floats, *, width: int) -> None:
    for column, lanes in vectors(width):
        at = token * width + column
        opening = gate.load(at, lanes)
        out.store(at, opening * functions.sigmoid(opening) * up.load(at, lanes), lanes)


@kernel
def decay(token: Value, x: Floats, bias: Floats, rate: Floats, out: Floats, *, width: int) -> None:
    for column, lanes in vectors(width):
        at = token * width + column
        step = functions.softplus(x.load(at, lanes) + bias.load(column, lanes))
        out.store(at, functions.exp(rate.load(column, lanes) * step), lanes)


@kernel
def rope(
    token: Value, x: Floats, cos: Floats, sin: Floats, *, width: int, size: int, pairs: int
) -> None:
    """Rotates in place."""
    for start in loop((token + 1) * width, start=token * width, step=size):
        for pair, lanes in vectors(pairs):
            c, s = (table.load(token * pairs + pair, lanes) for table in (cos, sin))
            first, second = x.load(start + pair, lanes), x.load(start + pairs + pair, lanes)
            x.store(start + pair, first * c - second * s, lanes)
            x.store(start + pairs + pair, second * c + first * s, lanes)
