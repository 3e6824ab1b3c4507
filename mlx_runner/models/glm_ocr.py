"""GLM-OCR: a Llama whose branches are normalised at both ends, behind a tower of much the same."""

from functools import partial

from mlx_runner.checkpoints.config import Config
from mlx_runner.kernels import Array
from mlx_runner.models.decoder import Block, Decoder, norm
from mlx_runner.models.layers import MLP, Layer, Projection, RMSNorm
from mlx_runner.models.llama import Attention
from mlx_runner.models.rotary import axes_in_runs, wavelengths
from mlx_runner.models.vision import LayerNorm, Tower, VisionBlock
from mlx_runner.models.weights import Weights


class GlmOcr(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        config = Config({"rms_norm_eps": 1e-5} | config.settings, config.origin)
        super().__init__(config, weights, SandwichBlock, wavelengths(config, config.head_size))


class SandwichBlock(Block):
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        mlp = MLP(weights / "mlp", config.size("hidden_size"), config.size("intermediate_size"))
        super().__init__(config, weights, Attention(config, weights / "self_attn"), mlp)
        self.post_self_attn_layernorm = norm(config, weights / "post_self_attn_layernorm")
        self.post_mlp_layernorm = norm(config, weights / "post_mlp_layernorm")

    def after(self, x: Array, mixed: Array, *gates: Array) -> Array:
        x = x + self.post_self_attn_layernorm(self.mixer.finish(mixed, *gates))
        return x + self.post_mlp_layernorm(self.mlp(self.post_attention_layernorm(x)))


class GlmOcrTower(Tower):
    def __init__(self, config: Config, weights: Weights) -> None:
        vision = config.section("vision_config")
        vision.require(hidden_act="silu")
        axes = axes_in_runs(config, len(wavelengths(config, config.head_size)))
        merger = Merger(vision, weights, config.size("hidden_size"))
        super().__init__(vision, weights, vision_block, merger, axes)


def vision_block(config: Config, weights: Weights) -> VisionBlock:
    mlp = MLP(weights / "mlp", config.size("hidden_size"), config.size("intermediate_size"))
    return VisionBlock(config, weights, partial(vision_norm, config), mlp)


def vision_norm(config: Config, weights: Weights, size: int) -> RMSNorm:
    return RMSNorm(weights, size, config.number("rms_norm_eps", 1e-5))


class Merger(Layer):
    """Makes one token of each square of patches."""

    def __init__(self, config: Config, weights: Weights, outputs: int) -> None:
        super().__init__(weights)
        width, own = config.size("hidden_size"), weights / "merger"
        self.square = width * config.size("spatial_merge_size", 2) ** 2
        self.post_layernorm = vision_norm(config, weights / "post_layernorm", width)
        self.downsample = Projection(weights, self.square, downsample=outputs)
        self.proj = Projection(own, outputs, proj=outputs)
        self.post_projection_norm = LayerNorm(own / "post_projection_norm", outputs, 1e-5)
        self.mlp = MLP(own, outputs, 3 * outputs)

    def __call__(self, x: Array) -> Array:
        x = self.downsample(self.post_layernorm(x).reshape(-1, self.square))
        return self.mlp(self.kernels.gelu(self.post_projection_norm(self.proj(x))))
