"""Qwen3.5: three gated DeltaNet layers to each one of gated attention, dense or with experts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.config import Config
from mlx_runner.kernels import Array
from mlx_runner.models.decoder import Block, Decoder, norm
from mlx_runner.models.layers import MLP, Layer, Projection, RoutedExperts
from mlx_runner.models.mixing import CausalAttention, DeltaMemory, Mixer, Prepared
from mlx_runner.models.rotary import wavelengths
from mlx_runner.models.weights import Weights


class Qwen35(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights, block, rotary_wavelengths(config))


def rotary_wavelengths(config: Config) -> NDArray[np.float32]:
    config = Config({"partial_rotary_factor": 0.25} | config.settings, config.origin)
    return wavelengths(config, config.size("head_dim"))


def block(config: Config, weights: Weights, index: int) -> Block:
    mixer: Mixer
    if kinds := config.per_layer("layer_types"):
        attends = kinds[index] == "full_attention"
    else:
        attends = (index + 1) % config.size("full_attention_interval", 4) == 0
    if attends:
        mixer = GatedAttention(config, weights / "self_attn")
    else:
        mixer = GatedDeltaNet(config, weights / "linear_attn")
    return Block(config, weights, mixer, feed_forward(config, weights / "mlp"))


def feed_forward(config: Config, weights: Weights) -> Layer:
    if config.get("num_experts"):
        return MixtureOfExperts(config, weights)
    return MLP(weights, config.size("hidden_size"), config.size("intermediate_size"))


class GatedAttention(Mixer):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(weights)
        width, size = config.size("hidden_size"), config.size("head_dim")
        heads, kv_heads = config.heads("num_attention_heads", "num_key_value_heads")
        self.heads, self.kv_heads, self.size = heads, kv_heads, size
        self.qkv_proj = Projection(
            weights, width, q_proj=heads * 2 * size, k_proj=kv_heads * size, v_proj=kv_heads * size
        )
        self.q_norm = norm(config, weights / "q_norm", size)
        self.k_norm = norm(config, weights / "k_norm", size)
        self.mix = CausalAttention(weights, heads, kv_heads, size)
        self.o_proj = Projection(weights, heads * size, o_proj=width)

    def prepare(self, x: Array, rotation: Any) -> Prepared:
        kernels, cuts = self.kernels, (2 * self.heads, 2 * self.heads + self.kv_heads)
        qkv = kernels.heads(self.qkv_proj(x), self.size)
        gated, keys, values = kernels.split(qkv, cuts, axis=1)
        queries, gate = gated[:, 0::2], gated[:, 1::2]  # Each head's query comes with its gate.
        queries = kernels.rope(self.q_norm(queries), rotation)
        keys = kernels.rope(self.k_norm(keys), rotation)
        return (queries, keys, values), (gate,)

    def finish(self, attended: Array, gate: Array) -> Array:
        return self.o_proj((attended * self.kernels.sigmoid(gate)).reshape(len(gate), -1))


class GatedDeltaNet(Mixer):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(weights)
        width, float32 = config.size("hidden_size"), self.kernels.xp.float32
        heads, key_heads = config.heads("linear_num_value_heads", "linear_num_key_heads")
        key_size, size = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
        channels = 2 * key_heads * key_size + heads * size
        self.in_proj = Projection(
            weights,
            width,
            in_proj_qkv=channels,
            in_proj_z=heads * size,
            in_proj_a=heads,
            in_proj_b=heads,
        )
        self.dt_bias = self.kernels.array(weights.floats("dt_bias", heads), float32)
        self.decay_rate = self.kernels.array(-np.exp(weights.floats("A_log", heads)), float32)
        conv = weights.floats("conv1d.weight", channels, config.size("linear_conv_kernel_dim"))
        self.mix = DeltaMemory(weights, conv, key_heads, key_size, heads, size)
        self.norm = norm(config, weights / "norm", size)
        self.out_proj = Projection(weights, heads * size, out_proj=width)
        # A GGUF has the columns of `out_proj` in another order, and its blocks cannot be cut up.
        self.tiled_by = key_heads if config.get("value_heads_tiled") and key_heads < heads else 0

    def prepare(self, x: Array, rotation: Any) -> Prepared:
        qkv, gate, forget, learn = self.in_proj.split(x)
        decay = self.kernels.decay(forget, self.dt_bias, self.decay_rate)
        return (qkv, decay, self.kernels.sigmoid(learn.astype(decay.dtype))), (gate,)

    def finish(self, recalled: Array, gate: Array) -> Array:
        tokens, size = len(gate), recalled.shape[-1]
        gated = self.kernels.swiglu(gate, self.norm(recalled).reshape(tokens, -1))
        if self.tiled_by:
            gated = gated.reshape(tokens, self.tiled_by, -1, size).swapaxes(1, 2)
        return self.out_proj(gated.reshape(tokens, -1))


class MixtureOfExperts(Layer):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(weights)
        width, hidden = config.size("hidden_size"), config.size("moe_intermediate_size")
        count = config.size("num_experts")
        visits = config.size("num_experts_per_tok", at_most=count)
        self.gates = Projection(weights, width, gate=count, shared_expert_gate=1)
        self.experts = RoutedExperts(weights / "experts", width, hidden, count, visits)
        shared_hidden = config.size("shared_expert_intermediate_size")
        self.shared_expert = MLP(weights / "shared_expert", width, shared_hidden)

    def __call__(self, x: Array) -> Array:
        kernels = self.kernels
        scores, shared_gate = self.gates.split(x)
        chosen = self.experts.choose(scores)
        # A softmax over all experts, renormalised over the chosen, is a softmax over the chosen.
        shares = kernels.softmax(kernels.xp.take_along_axis(scores, chosen, axis=-1))
        routed = self.experts(x, chosen, shares)
        return routed + kernels.sigmoid(shared_gate) * self.shared_expert(x)
