"""Kimi-Linear: delta attention that forgets per channel, latent attention, and experts.

Nothing is rotated: the model knows order from its delta layers alone.
"""

from typing import Any

import numpy as np

from mlx_runner.checkpoints.config import Config
from mlx_runner.checkpoints.tensor import Tensor
from mlx_runner.kernels import Array
from mlx_runner.models.decoder import Block, Decoder, norm
from mlx_runner.models.layers import MLP, Layer, Projection, RMSNorm, RoutedExperts
from mlx_runner.models.mixing import DeltaMemory, Mixer, Prepared
from mlx_runner.models.state import State
from mlx_runner.models.weights import Weights


class KimiLinear(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        config.require(q_lora_rank=None, mla_use_nope=True, num_expert_group=1, moe_layer_freq=1)
        config.require(moe_router_activation_func="sigmoid", moe_renormalize=True)
        super().__init__(config, weights, block)


def block(config: Config, weights: Weights, index: int) -> Block:
    mixer: Mixer
    mlp: Layer
    if "self_attn.A_log" in weights:
        mixer = DeltaAttention(config, weights / "self_attn")
    else:
        mixer = LatentAttention(config, weights / "self_attn")
    if "mlp.gate.weight" in weights:
        mlp = MixtureOfExperts(config, weights / "mlp")
    else:
        mlp = MLP(weights / "mlp", config.size("hidden_size"), config.size("intermediate_size"))
    return Block(config, weights, mixer, mlp)


class DeltaAttention(Mixer):
    """KDA. Its forget and output gates each pass through a bottleneck of one head's size."""

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(weights)
        own, float32 = config.section("linear_attn_config"), self.kernels.xp.float32
        width = config.size("hidden_size")
        heads = own.size("num_heads", config.get("linear_num_heads"))
        size = own.size("head_dim", config.get("linear_head_dim"))
        taps = own.size("short_conv_kernel_size", config.get("linear_conv_kernel_dim", 4))
        inner, self.size = heads * size, size
        self.qkv_proj = Projection(weights, width, q_proj=inner, k_proj=inner, v_proj=inner)
        self.gates_proj = Projection(weights, width, f_a_proj=size, g_a_proj=size, b_proj=heads)
        self.f_b_proj = Projection(weights, size, f_b_proj=inner)
        self.g_b_proj = Projection(weights, size, g_b_proj=inner)
        self.dt_bias = self.kernels.array(weights.floats("dt_bias", inner), float32)
        rates = -np.exp(weights.floats("A_log", heads)).repeat(size)
        self.decay_rate = self.kernels.array(rates, float32)
        convs = [weights.floats(f"{part}_conv1d.weight", inner, taps) for part in "qkv"]
        self.mix = DeltaMemory(weights, np.concatenate(convs), heads, size, heads, size)
        self.o_norm = norm(config, weights / "o_norm", size)
        self.o_proj = Projection(weights, inner, o_proj=width)

    def prepare(self, x: Array, rotation: Any) -> Prepared:
        forget, gate, learn = self.gates_proj.split(x)
        decay = self.kernels.decay(self.f_b_proj(forget), self.dt_bias, self.decay_rate)
        beta = self.kernels.sigmoid(learn.astype(decay.dtype))
        return (self.qkv_proj(x), decay.reshape(len(x), -1, self.size), beta), (gate,)

    def finish(self, recalled: Array, gate: Array) -> Array:
        recalled = self.o_norm(recalled).reshape(len(gate), -1)
        return self.o_proj(recalled * self.kernels.sigmoid(self.g_b_proj(gate)))


class LatentAttention(Mixer):
    """MLA. Every head's keys and values are linear maps of one latent, so only that is kept.

    The maps are never applied to the history. Since q . (K latent) = (K' q) . latent, the query
    is moved into the latent's space, and the result is moved out of it.
    """

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(weights)
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        rank, value_size = config.size("kv_lora_rank"), config.size("v_head_dim")
        own, shared = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
        self.rank, self.own, self.shared, self.scale = rank, own, shared, (own + shared) ** -0.5
        self.in_proj = Projection(
            weights, width, q_proj=heads * (own + shared), kv_a_proj_with_mqa=rank + shared
        )
        self.kv_a_layernorm = RMSNorm(weights / "kv_a_layernorm", rank, eps=1e-6)
        if "kv_b_proj.weight" in weights:
            maps = weights.tensor("kv_b_proj.weight", heads * (own + value_size), rank)
            per_head = maps.to_float32().reshape(heads, own + value_size, rank)
            into, out_of = Tensor.of(per_head[:, :own].mT), Tensor.of(per_head[:, own:])
        else:
            into = weights.tensor("embed_q.weight", heads, rank, own)
            out_of = weights.tensor("unembed_out.weight", heads, value_size, rank)
        self.into_latent = self.kernels.experts([into[head] for head in range(heads)])
        self.out_of_latent = self.kernels.experts([out_of[head] for head in range(heads)])
        self.o_proj = Projection(weights, heads * value_size, o_proj=width)
        self.slot = weights.layout.add_history(1, rank + shared)
        weights.layout.add_attention(heads, rank + shared)

    def prepare(self, x: Array, rotation: Any) -> Prepared:
        kernels, join = self.kernels, self.kernels.xp.concatenate
        queries, kv = self.in_proj.split(x)
        own, shared = kernels.split(kernels.heads(queries, self.own + self.shared), [self.own], -1)
        queries = join([self.into_latent.each(own), shared], axis=-1)
        latent, shared = kernels.split(kernels.heads(kv, self.rank + self.shared), [self.rank], -1)
        return (queries, join([self.kv_a_layernorm(latent), shared], axis=-1)), ()

    def mix(self, state: State, queries: Array, latent: Array) -> Array:
        history, length = state.histories[self.slot], state.length + len(queries)
        self.kernels.write(history, state.length, latent)
        return self.kernels.attention(queries, history, history, length, self.rank, self.scale)

    def finish(self, attended: Array) -> Array:
        return self.o_proj(self.out_of_latent.each(attended).reshape(len(attended), -1))


class MixtureOfExperts(Layer):
    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(weights)
        width, hidden = config.size("hidden_size"), config.size("moe_intermediate_size")
        count = config.size("num_experts", config.get("num_local_experts"))
        visits = config.size(
            "num_experts_per_token", config.get("num_experts_per_tok"), at_most=count
        )
        self.gate = Projection(weights, width, gate=count)
        preference = weights.floats("gate.e_score_correction_bias", count)
        self.preference = self.kernels.array(preference, self.kernels.xp.float32)
        self.experts = RoutedExperts(weights / "experts", width, hidden, count, visits)
        self.routed_scale = config.number("routed_scaling_factor")
        shared = config.size("num_shared_experts", config.get("n_shared_experts", 1))
        self.shared_experts = MLP(weights / "shared_experts", width, shared * hidden)

    def __call__(self, x: Array) -> Array:
        xp = self.kernels.xp
        affinities = self.kernels.sigmoid(self.gate(x).astype(xp.float32))
        chosen = self.experts.choose(affinities + self.preference)  # It sways the choice only.
        best = xp.take_along_axis(affinities, chosen, axis=-1)
        routed = self.experts(x, chosen, best / (best.sum(axis=-1, keepdims=True) + 1e-20))
        return routed * self.routed_scale + self.shared_experts(x)
