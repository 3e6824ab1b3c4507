"""The layers that treat each token by itself."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from mlx.nn.layers.base import Module

from mlx_runner.kernels import Array
from mlx_runner.models.weights import Weights


class Layer(Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels = weights.kernels


class Projection(Layer):
    """Linear maps of one input, run as one product: `Projection(w, 64, q_proj=64, k_proj=32)`."""

    def __init__(self, weights: Weights, inputs: int, **outputs: int) -> None:
        super().__init__(weights)
        parts = [weights.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        self.matrix = self.kernels.linear(parts)
        self.bias = None
        if any(f"{name}.bias" in weights for name in outputs):
            biases = [weights.floats(f"{name}.bias", size) for name, size in outputs.items()]
            self.bias = self.kernels.array(np.concatenate(biases))
        self.cuts = tuple(accumulate(outputs.values()))[:-1]
        weights.layout.add_activation(sum(outputs.values()))

    def __call__(self, x: Array) -> Array:
        y = self.matrix(x)
        return y if self.bias is None else y + self.bias

    def split(self, x: Array) -> Sequence[Array]:
        """The result of each map by itself."""
        return self.kernels.split(self(x), self.cuts, axis=1)


class RMSNorm(Layer):
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        super().__init__(weights)
        self.weight = self.kernels.array(weights.floats("weight", size))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class MLP(Layer):
    def __init__(self, weights: Weights, width: int, hidden: int) -> None:
        super().__init__(weights)
        self.gate_up_proj = Projection(weights, width, gate_proj=hidden, up_proj=hidden)
        self.down_proj = Projection(weights, hidden, down_proj=width)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(self.kernels.swiglu(*self.gate_up_proj.split(x)))


class RoutedExperts(Layer):
    """Many MLPs, of which each token visits a few."""

    def __init__(self, weights: Weights, width: int, hidden: int, count: int, visits: int) -> None:
        super().__init__(weights)
        self.gate_proj = weights.experts("gate_proj", count, hidden, width)
        self.up_proj = weights.experts("up_proj", count, hidden, width)
        self.down_proj = weights.experts("down_proj", count, width, hidden)
        self.visits = visits
        weights.layout.add_activation(visits * max(width, hidden))

    def choose(self, scores: Array) -> Array:
        """The experts with the highest scores, [tokens, visits]."""
        return self.kernels.xp.argpartition(scores, -self.visits, axis=-1)[:, -self.visits :]

    def __call__(self, x: Array, chosen: Array, shares: Array) -> Array:
        """The sum of the chosen experts' answers, each times its share."""
        tokens, width = x.shape
        x = self.kernels.heads(x, width)
        hidden = self.kernels.swiglu(self.gate_proj(x, chosen), self.up_proj(x, chosen))
        answers = self.down_proj(hidden, chosen).reshape(tokens, -1, width)
        return (shares.astype(x.dtype)[:, None] @ answers).squeeze(1)
