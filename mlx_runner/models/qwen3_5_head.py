"""Qwen3.5's head for multi-token prediction: one more block, which looks a token further ahead.

Given the model's hidden state at a token, and the token that was drawn after it, it estimates the
hidden state at that next token. It shares the model's embedding and output matrix.
"""

from mlx_runner.checkpoints.config import Config
from mlx_runner.kernels import Array
from mlx_runner.models.decoder import Block, norm
from mlx_runner.models.layers import Layer, Projection
from mlx_runner.models.qwen3_5 import GatedAttention, feed_forward
from mlx_runner.models.state import Batch
from mlx_runner.models.weights import Weights


class PredictionHead(Layer):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(weights)
        width, own = config.size("hidden_size"), weights / "layers" / 0
        self.layout = weights.layout
        self.pre_fc_norm_embedding = norm(config, weights / "pre_fc_norm_embedding")
        self.pre_fc_norm_hidden = norm(config, weights / "pre_fc_norm_hidden")
        self.fc = Projection(weights, 2 * width, fc=width)
        attention = GatedAttention(config, own / "self_attn")
        self.block = Block(config, own, attention, feed_forward(config, own / "mlp"))
        self.norm = norm(config, weights / "norm")

    def __call__(self, embeddings: Array, hidden: Array, batch: Batch) -> Array:
        both = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)]
        return self.norm(self.block(self.fc(self.kernels.xp.concatenate(both, axis=-1)), batch))
