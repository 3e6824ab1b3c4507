"""The tensors of an original checkpoint, worked out from its config."""

from types import SimpleNamespace
from typing import Any

Shapes = dict[str, tuple[int, ...]]


def tensor_shapes(config: dict[str, Any]) -> Shapes:
    c = SimpleNamespace(**config)
    is_qwen = c.model_type.startswith("qwen3_5")
    block = _qwen if is_qwen else _llama if c.model_type == "llama" else _kimi
    body: Shapes = {"embed_tokens.weight": (c.vocab_size, c.hidden_size)}
    body["norm.weight"] = (c.hidden_size,)
    for index in range(c.num_hidden_layers):
        norms = _weights(input_layernorm=c.hidden_size, post_attention_layernorm=c.hidden_size)
        body |= _under(f"layers.{index}", norms | block(c, index))
    head = {} if c.tie_word_embeddings else _weights(lm_head=(c.vocab_size, c.hidden_size))
    return _under("model.language_model" if is_qwen else "model", body) | head


def _llama(c: Any, index: int) -> Shapes:
    return _attention(c, query_parts=1) | _mlp("mlp", c, c.intermediate_size)


def _qwen(c: Any, index: int) -> Shapes:
    width, heads = c.hidden_size, c.linear_num_value_heads
    if (index + 1) % c.full_attention_interval == 0:
        mixer = _attention(c, query_parts=2)
        mixer |= _under("self_attn", _weights(q_norm=c.head_dim, k_norm=c.head_dim))
    else:
        inner = heads * c.linear_value_head_dim
        channels = 2 * c.linear_num_key_heads * c.linear_key_head_dim + inner
        delta = _weights(
            in_proj_qkv=(channels, width),
            in_proj_z=(inner, width),
            in_proj_a=(heads, width),
            in_proj_b=(heads, width),
            conv1d=(channels, 1, c.linear_conv_kernel_dim),
            norm=c.linear_value_head_dim,
            out_proj=(width, inner),
        )
        mixer = _under("linear_attn", delta | {"A_log": (heads,), "dt_bias": (heads,)})
    if not hasattr(c, "num_experts"):
        return mixer | _mlp("mlp", c, c.intermediate_size)
    mlp = _weights(gate=(c.num_experts, width), shared_expert_gate=(1, width))
    mlp |= _mlp("shared_expert", c, c.shared_expert_intermediate_size)
    for expert in range(c.num_experts):
        mlp |= _mlp(f"experts.{expert}", c, c.moe_intermediate_size)
    return mixer | _under("mlp", mlp)


def _kimi(c: Any, index: int) -> Shapes:
    width, kda = c.hidden_size, SimpleNamespace(**c.linear_attn_config)
    if index + 1 in kda.kda_layers:
        size, inner = kda.head_dim, kda.num_heads * kda.head_dim
        mixer = _weights(b_proj=(kda.num_heads, width), o_norm=size, o_proj=(width, inner))
        mixer |= {"A_log": (1, 1, kda.num_heads, 1), "dt_bias": (inner,)}
        for part in "qkv":
            mixer[f"{part}_proj.weight"] = (inner, width)
            mixer[f"{part}_conv1d.weight"] = (inner, 1, kda.short_conv_kernel_size)
        for gate in "fg":
            mixer |= {
                f"{gate}_a_proj.weight": (size, width),
                f"{gate}_b_proj.weight": (inner, size),
            }
    else:
        heads, rank = c.num_attention_heads, c.kv_lora_rank
        mixer = _weights(
            q_proj=(heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), width),
            kv_a_proj_with_mqa=(rank + c.qk_rope_head_dim, width),
            kv_a_layernorm=rank,
            kv_b_proj=(heads * (c.qk_nope_head_dim + c.v_head_dim), rank),
            o_proj=(width, heads * c.v_head_dim),
        )
    if index < c.first_k_dense_replace:
        return _under("self_attn", mixer) | _mlp("mlp", c, c.intermediate_size)
    hidden = c.moe_intermediate_size
    moe = _weights(gate=(c.num_experts, width)) | _mlp("shared_experts", c, hidden)
    moe["gate.e_score_correction_bias"] = (c.num_experts,)
    for expert in range(c.num_experts):
        matrices = _weights(w1=(hidden, width), w2=(width, hidden), w3=(hidden, width))
        moe |= _under(f"experts.{expert}", matrices)
    return _under("self_attn", mixer) | _under("block_sparse_moe", moe)


def _attention(c: Any, query_parts: int) -> Shapes:
    width, inner = c.hidden_size, c.num_attention_heads * c.head_dim
    shared = c.num_key_value_heads * c.head_dim, width
    matrices = _weights(
        q_proj=(query_parts * inner, width), k_proj=shared, v_proj=shared, o_proj=(width, inner)
    )
    return _under("self_attn", matrices)


def _mlp(name: str, c: Any, hidden: int) -> Shapes:
    up = hidden, c.hidden_size
    return _under(name, _weights(gate_proj=up, up_proj=up, down_proj=up[::-1]))


def _weights(**shapes: int | tuple[int, ...]) -> Shapes:
    return {f"{name}.weight": (s,) if isinstance(s, int) else s for name, s in shapes.items()}


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
