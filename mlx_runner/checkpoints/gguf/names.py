"""GGUF's tensor names as our canonical ones."""

import re

from mlx_runner.checkpoints.config import Config
from mlx_runner.errors import LoadError

NOT_TEXT = re.compile(r"(v|mm|mtp)\.")
NAME = re.compile(r"(?:blk\.(0|[1-9]\d{0,5})\.)?(\w+)(\.weight|\.bias)?", re.ASCII)

TRUNK = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
TRUNK |= {"rope_freqs": "rope_freqs"}

_BLOCK = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def _experts(shared: str) -> dict[str, str]:
    names = {"ffn_gate_inp": "mlp.gate", "ffn_gate_up_exps": "mlp.experts.gate_up_proj"}
    for part in ("gate", "up", "down"):
        names[f"ffn_{part}_exps"] = f"mlp.experts.{part}_proj"
        names[f"ffn_{part}_shexp"] = f"mlp.{shared}.{part}_proj"
    return names


BLOCKS = {
    "llama": _BLOCK,
    "glm_ocr": {
        **_BLOCK,
        "attn_out": "self_attn.o_proj",
        "post_attn_norm": "post_self_attn_layernorm",
        "post_ffn_norm": "post_mlp_layernorm",
    },
    "qwen3_5": {
        **_BLOCK,
        **_experts("shared_expert"),
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "post_attention_norm": "post_attention_layernorm",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
    "kimi_linear": {
        **_BLOCK,
        **_experts("shared_experts"),
        **{f"ssm_conv1d_{part}": f"self_attn.{part}_conv1d" for part in "qkv"},
        **{f"ssm_{part}": f"self_attn.{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")},
        "exp_probs_b": "mlp.gate.e_score_correction_bias",
        "ssm_beta": "self_attn.b_proj",
        "ssm_a": "self_attn.A_log",
        "ssm_dt": "self_attn.dt_bias",
        "ssm_norm": "self_attn.o_norm",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_k_b": "self_attn.embed_q",
        "attn_v_b": "self_attn.unembed_out",
    },
}


# The head for multi-token prediction, beside its block. llama.cpp's names, then Ollama's. Ollama
# leaves these norms as the originals have them: as each factor's offset from one.
HEAD = {
    "nextn.eh_proj.weight": "fc.weight",
    "nextn.enorm.weight": "pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
    "fc.weight": "fc.weight",
    **{
        f"{n}.weight": f"{n}.offset"
        for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    },
}


def head_name(name: str, config: Config) -> str | None:
    """None for any tensor that is not a known part of Qwen3.5's head."""
    prefixes = rf"mtp\.layers\.0|mtp|blk\.{config.size('num_hidden_layers')}"
    if not (match := re.fullmatch(rf"(?:{prefixes})\.(.*)", name)):
        return None
    if match[1] in HEAD:
        return f"mtp.{HEAD[match[1]]}"
    module = BLOCKS["qwen3_5"].get(match[1].removesuffix(".weight"))
    return module and f"mtp.layers.0.{module}.weight"


def canonical_name(name: str, config: Config) -> str | None:
    """None for the tensors of vision and of multi-token prediction."""
    layers = config.size("num_hidden_layers")
    predicting = range(layers, layers + config.get("num_nextn_predict_layers", 0))
    if NOT_TEXT.match(name) or name.startswith(tuple(f"blk.{n}." for n in predicting)):
        return None
    match = NAME.fullmatch(name)
    layer, module, suffix = match.groups("") if match else ("", "", "")
    ours = (BLOCKS[config.family] if layer else TRUNK).get(module, "")
    is_whole_name = ours.endswith(("A_log", "_bias"))
    takes_bias = ours.endswith("_proj") and ".experts." not in ours
    # To pass over a tensor that we have no place for would be to run another model.
    if (
        not ours
        or int(layer or 0) >= layers
        or not (is_whole_name or takes_bias or suffix != ".bias")
    ):
        raise LoadError(f"{config.origin} has the tensor {name}, which is not supported.")
    return (f"layers.{layer}." if layer else "") + ours + ("" if is_whole_name else suffix)
