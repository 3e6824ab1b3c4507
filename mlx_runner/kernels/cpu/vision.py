"""The kernels that only the vision towers need. A task is a token."""

import math

from mlx_runner.kernels.cpu.functions import exp, maximum, polynomial, sigmoid, sqrt, total
from mlx_runner.kernels.cpu.kernel import kernel
from mlx_runner.kernels.cpu.language import Floats, Value, Variable, filled, padded, vectors, where

# Formula 7.1.26 of Abramowitz and Stegun, which gives erf to within 1.5e-7.
ERF_SCALE = 0.3275911
ERF_SERIES = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


@kernel
def layer_norm(
    token: Value, x: Floats, weight: Floats, bias: Floats, out: Floats, *, width: int, eps: float
) -> None:
    x += token * width
    sums, squares = Variable(filled(0.0)), Variable(filled(0.0))
    for column, lanes in vectors(width):
        sums.value += x.load(column, lanes)
    mean = total(sums.value) / width
    for column, lanes in vectors(width):
        centred = padded((x.load(column, lanes) - mean).pick(range(lanes)))
        squares.value += centred * centred
    scale = 1.0 / sqrt(total(squares.value) / width + eps)
    for column, lanes in vectors(width):
        scaled = (x.load(column, lanes) - mean) * scale * weight.load(column, lanes)
        out.store(token * width + column, scaled + bias.load(column, lanes), lanes)


@kernel
def gelu(token: Value, x: Floats, out: Floats, *, width: int, approximate: bool) -> None:
    for column, lanes in vectors(width):
        value = x.load(token * width + column, lanes)
        share = _nearly_normal(value) if approximate else _normal(value)
        out.store(token * width + column, value * share, lanes)


def _normal(x: Value) -> Value:
    """The share of a standard normal distribution that lies below x."""
    t = 1.0 / (1.0 + maximum(x, -x) * (ERF_SCALE / math.sqrt(2)))
    tail = 0.5 * polynomial(t, ERF_SERIES) * exp(-0.5 * x * x)
    return where(x < 0.0, tail, 1.0 - tail)


def _nearly_normal(x: Value) -> Value:
    """The usual form with tanh, for (1 + tanh(y)) / 2 = sigmoid(2y)."""
    return sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
