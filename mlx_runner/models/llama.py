"""Llama: grouped-query attention with rotary positions, and a gated MLP."""

from typing import Any

from mlx_runner.checkpoints.config import Config
from mlx_runner.kernels import Array
from mlx_runner.models.decoder import Block, Decoder
from mlx_runner.models.layers import MLP, Projection
from mlx_runner.models.mixing import CausalAttention, Mixer, Prepared
from mlx_runner.models.rotary import wavelengths
from mlx_runner.models.weights import Weights


class Llama(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        lengths = wavelengths(config, config.head_size)
        if "rope_freqs.weight" in weights:  # GGUF has Llama 3's scaling as a factor for each pair.
            lengths *= weights.floats("rope_freqs.weight", len(lengths))
        super().__init__(config, weights, block, lengths)


def block(config: Config, weights: Weights, index: int) -> Block:
    attention = Attention(config, weights / "self_attn")
    mlp = MLP(weights / "mlp", config.size("hidden_size"), config.size("intermediate_size"))
    return Block(config, weights, attention, mlp)


class Attention(Mixer):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(weights)
        width, size = config.size("hidden_size"), config.head_size
        heads, kv_heads = config.heads("num_attention_heads", "num_key_value_heads")
        self.heads, self.kv_heads, self.size = heads, kv_heads, size
        self.qkv_proj = Projection(
            weights, width, q_proj=heads * size, k_proj=kv_heads * size, v_proj=kv_heads * size
        )
        self.mix = CausalAttention(weights, heads, kv_heads, size)
        self.o_proj = Projection(weights, heads * size, o_proj=width)

    def prepare(self, x: Array, rotation: Any) -> Prepared:
        kernels = self.kernels
        qkv = kernels.heads(self.qkv_proj(x), self.size)
        qk, values = kernels.split(qkv, [self.heads + self.kv_heads], axis=1)
        queries, keys = kernels.split(kernels.rope(qk, rotation), [self.heads], axis=1)
        return (queries, keys, values), ()

    def finish(self, attended: Array) -> Array:
        return self.o_proj(attended.reshape(len(attended), -1))
