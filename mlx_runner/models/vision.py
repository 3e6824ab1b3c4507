"""What the vision towers share: a transformer in which every patch of an image sees every other.

A large image takes minutes on a CPU, and macOS kills a command buffer that runs for long. So a
tower is a generator, which works through a strip of patches at a time and yields what it has made.
Whoever drives it waits for that, and may do other work before going on.
"""

from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.config import Config
from mlx_runner.errors import LoadError
from mlx_runner.images.patches import Patches
from mlx_runner.kernels import Array
from mlx_runner.models.layers import Layer, Projection
from mlx_runner.models.weights import Weights

Work = Generator[Any, None, Array]


class Tower(Layer):
    """`axes` says which of time, row and column turns each rotary pair of the language model."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        block: Callable[[Config, Weights], "VisionBlock"],
        merger: Layer,
        axes: NDArray[np.int64],
    ) -> None:
        super().__init__(weights)
        width, self.heads = config.size("hidden_size"), config.size("num_heads")
        self.size = width // self.heads
        if width % (4 * self.heads):
            raise LoadError(f"{config.origin}: the vision tower's heads cannot rotate on two axes.")
        pixels = 3 * config.size("patch_size") ** 2
        self.patch_embed = Projection(weights / "patch_embed", pixels, proj=width)
        self.blocks = [block(config, weights / "blocks" / n) for n in range(config.size("depth"))]
        self.merger = merger
        self.axes = axes
        # Half of a head's pairs turn with the patch's row, and the other half with its column.
        theta = config.section("rope_parameters").number("rope_theta", 10000.0)
        lengths = np.tile(theta ** (np.arange(0, self.size, 4) / self.size), 2).astype(np.float32)
        self._wavelengths = self.kernels.array(lengths, self.kernels.xp.float32)

    def __call__(self, strips: list[Patches]) -> Work:
        """Returns the embedding of each of the image's tokens."""
        kernels, count = self.kernels, sum(map(len, strips))
        keys, values = (kernels.history(self.heads, count, self.size, None, 0) for _ in "kv")
        rotations, xs = [self._rotation(strip) for strip in strips], []
        for strip in strips:
            xs.append(self.embed(strip))
            yield xs[-1]
        for block in self.blocks:
            queries = []
            for strip, x, rotation in zip(strips, xs, rotations, strict=True):
                asked, new_keys, new_values = block.project(x, rotation)
                queries.append(asked)
                kernels.write(keys, strip.start, new_keys)
                kernels.write(values, strip.start, new_values)
                yield asked, keys, values
            for n in range(len(strips)):
                xs[n] = block(xs[n], queries[n], keys, values)
                yield xs[n]
        for n in range(len(strips)):
            xs[n] = self.merger(xs[n])
            yield xs[n]
        return kernels.xp.concatenate(xs)

    @property
    def passes(self) -> int:
        """How many times it yields for each strip."""
        return 2 * len(self.blocks) + 2

    def embed(self, patches: Patches) -> Array:
        return self.patch_embed(self.kernels.array(patches.colours()))

    def _rotation(self, patches: Patches) -> Any:
        positions = np.repeat(patches.places, self.size // 4, axis=1)
        return self.kernels.axial_rotation(positions, self._wavelengths)


class VisionBlock(Layer):
    """It comes in two halves, since a patch can attend only once all have their keys."""

    def __init__(
        self, config: Config, weights: Weights, norm: Callable[[Weights, int], Layer], mlp: Layer
    ) -> None:
        super().__init__(weights)
        width, attn = config.size("hidden_size"), weights / "attn"
        self.size = width // config.size("num_heads")
        self.norm1, self.norm2 = norm(weights / "norm1", width), norm(weights / "norm2", width)
        self.qkv_proj = Projection(attn, width, q_proj=width, k_proj=width, v_proj=width)
        self.q_norm = self.k_norm = None
        if "q_norm.weight" in attn:
            self.q_norm, self.k_norm = (norm(attn / f"{part}_norm", self.size) for part in "qk")
        self.proj = Projection(attn, width, proj=width)
        self.mlp = mlp

    def project(self, x: Array, rotation: Any) -> tuple[Array, Array, Array]:
        parts = self.qkv_proj.split(self.norm1(x))
        queries, keys, values = (self.kernels.heads(y, self.size) for y in parts)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        return self.kernels.rope(queries, rotation), self.kernels.rope(keys, rotation), values

    def __call__(self, x: Array, queries: Array, keys: Array, values: Array) -> Array:
        x = x + self.proj(self.kernels.full_attention(queries, keys, values, self.size**-0.5))
        return x + self.mlp(self.norm2(x))


class LayerNorm(Layer):
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        super().__init__(weights)
        self.weight = self.kernels.array(weights.floats("weight", size))
        self.bias = self.kernels.array(weights.floats("bias", size))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return self.kernels.layer_norm(x, self.weight, self.bias, self.eps)
