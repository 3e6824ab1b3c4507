"""A small model of each family. Heads have their published sizes, which decide Metal's kernels."""

from typing import Any

COMMON = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": False,
}


def qwen3_5(**changes: Any) -> dict[str, Any]:
    return COMMON | {
        "model_type": "qwen3_5_moe" if "num_experts" in changes else "qwen3_5",
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
        **changes,
    }


SMALL: dict[str, dict[str, Any]] = {
    "llama": COMMON
    | {
        "model_type": "llama",
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rope_theta": 500_000.0,
    },
    "qwen3.5": qwen3_5(num_hidden_layers=2, full_attention_interval=2),
    "qwen3.5-moe": qwen3_5(
        num_hidden_layers=2,
        full_attention_interval=2,
        linear_num_value_heads=32,
        num_experts=8,
        num_experts_per_tok=4,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
    ),
    "kimi-linear": COMMON
    | {
        "model_type": "kimi_linear",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "linear_attn_config": {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "num_heads": 32,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
        "num_attention_heads": 4,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "num_experts": 8,
        "num_experts_per_token": 4,
        "num_shared_experts": 1,
        "moe_intermediate_size": 64,
        "routed_scaling_factor": 2.446,
    },
}
