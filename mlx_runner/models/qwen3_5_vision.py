"""Qwen3.5's tower: a plain vision transformer, with learned places as well as rotary ones."""

import math
from functools import partial
from itertools import product

import numpy as np

from mlx_runner.checkpoints.config import Config
from mlx_runner.images.patches import Patches
from mlx_runner.kernels import Array
from mlx_runner.models.layers import Layer, Projection
from mlx_runner.models.qwen3_5 import rotary_wavelengths
from mlx_runner.models.rotary import axes_in_turn
from mlx_runner.models.vision import LayerNorm, Tower, VisionBlock
from mlx_runner.models.weights import Weights

norm = partial(LayerNorm, eps=1e-6)


class Qwen35Tower(Tower):
    def __init__(self, config: Config, weights: Weights) -> None:
        vision = config.section("vision_config")
        vision.require(hidden_act="gelu_pytorch_tanh", deepstack_visual_indexes=[])
        axes = axes_in_turn(config, len(rotary_wavelengths(config)))
        merger = Merger(vision, weights / "merger", config.size("hidden_size"))
        super().__init__(vision, weights, block, merger, axes)
        shape = vision.size("num_position_embeddings"), vision.size("hidden_size")
        self.pos_embed = self.kernels.linear([weights.tensor("pos_embed.weight", *shape)])
        self.side = math.isqrt(shape[0])

    def embed(self, patches: Patches) -> Array:
        """The learned places form a square, which is stretched over the image, corner to corner."""
        kernels, last = self.kernels, self.side - 1
        at = patches.places * last / np.maximum(np.array(patches.grid) - 1, 1)
        learned = 0
        for step in product((0, 1), repeat=2):
            corner = np.floor(at) + step
            share = np.prod(1 - np.abs(at - corner), axis=1, keepdims=True, dtype=np.float32)
            row, column = np.minimum(corner, last).astype(np.int32).T
            nearby = self.pos_embed.rows(kernels.xp.array(row * self.side + column))
            learned += nearby * kernels.array(share, kernels.xp.float32)
        return (super().embed(patches) + learned).astype(kernels.dtype)


def block(config: Config, weights: Weights) -> VisionBlock:
    width, hidden = config.size("hidden_size"), config.size("intermediate_size")
    mlp = GeluMLP(weights / "mlp", width, hidden, width, approximate=True)
    return VisionBlock(config, weights, norm, mlp)


class GeluMLP(Layer):
    def __init__(
        self, weights: Weights, inputs: int, hidden: int, outputs: int, *, approximate: bool
    ) -> None:
        super().__init__(weights)
        self.linear_fc1 = Projection(weights, inputs, linear_fc1=hidden)
        self.linear_fc2 = Projection(weights, hidden, linear_fc2=outputs)
        self.approximate = approximate

    def __call__(self, x: Array) -> Array:
        return self.linear_fc2(self.kernels.gelu(self.linear_fc1(x), self.approximate))


class Merger(Layer):
    """Makes one token of each square of patches."""

    def __init__(self, config: Config, weights: Weights, outputs: int) -> None:
        super().__init__(weights)
        width = config.size("hidden_size")
        self.square = width * config.size("spatial_merge_size", 2) ** 2
        self.norm = norm(weights / "norm", width)
        self.mlp = GeluMLP(weights, self.square, self.square, outputs, approximate=False)

    def __call__(self, x: Array) -> Array:
        return self.mlp(self.norm(x).reshape(-1, self.square))
