"""GGUF's metadata as the config.json that the model was converted from."""

from collections.abc import Callable
from typing import Any

from mlx_runner.checkpoints.config import Config
from mlx_runner.checkpoints.gguf.header import Header
from mlx_runner.checkpoints.gguf.vision import vision_settings
from mlx_runner.errors import LoadError

MOST_LAYERS, MOST_EXPERTS, LARGEST_SIZE, LONGEST_CONTEXT = 1024, 4096, 1 << 20, 1 << 31
SIGMOID = 2  # As an expert_gating_func.

Settings = dict[str, Any]


class _Keys:
    """The keys of one architecture. Errors name them as the file does."""

    def __init__(self, metadata: Config, architecture: str) -> None:
        self.metadata, self.prefix = metadata, f"{architecture}."

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(self.prefix + key, default)

    def size(self, key: str, default: int | None = None, at_most: int = LARGEST_SIZE) -> int:
        return self.metadata.size(self.prefix + key, default, at_most)

    def number(self, key: str, default: float | None = None) -> float:
        return self.metadata.number(self.prefix + key, default)

    def require(self, key: str, supported: Any) -> None:
        self.metadata.require(**{self.prefix + key: supported})

    def sizes(self, key: str, default: int) -> list[int]:
        """A size that may be given for each layer. Zero marks the layers that have none."""
        values = self.get(key)
        if not isinstance(values, list):
            return [self.size(key, default)]
        is_valid = all(type(n) is int and 0 <= n <= LARGEST_SIZE for n in values)
        if not is_valid or len(set(values) - {0}) != 1:
            raise self.metadata.error(self.prefix + key, "one size for all layers that have it")
        return values


def read_config(header: Header, origin: str) -> Config:
    metadata = Config(header.metadata, origin)
    architecture = str(metadata.get("general.architecture", "unnamed"))
    if metadata.get("general.type") == "adapter":
        raise LoadError(f"{origin} is an adapter, not a model. Adapters are not supported.")
    if architecture not in ARCHITECTURES:
        raise LoadError(
            f"The architecture {architecture[:80]!r} of {origin} is not supported. "
            "mlx-runner runs Llama, Qwen3.5, Kimi-Linear and GLM-OCR."
        )
    if "token_embd.weight" not in header.tensors:
        raise LoadError(f"{origin} has no tensor token_embd.weight.")
    keys = _Keys(metadata, architecture)
    keys.require("attention.causal", True)  # Otherwise it is a model for embeddings.
    blocks, predicting = keys.size("block_count", at_most=MOST_LAYERS), 0
    if keys.get("nextn_predict_layers"):  # The blocks for multi-token prediction are counted too.
        predicting = keys.size("nextn_predict_layers", at_most=blocks - 1)
    common = {
        "num_hidden_layers": blocks - predicting,
        "num_nextn_predict_layers": predicting,
        "hidden_size": keys.size("embedding_length"),
        "num_attention_heads": keys.size("attention.head_count"),
        "max_position_embeddings": keys.size("context_length", at_most=LONGEST_CONTEXT),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    common |= vision_settings(header, architecture)
    return Config(common | ARCHITECTURES[architecture](keys, header), origin)


def _llama(keys: _Keys, header: Header) -> Settings:
    if keys.get("expert_count"):
        raise LoadError(f"{keys.metadata.origin} is a Llama with experts, which is not supported.")
    own = {"model_type": "llama", "intermediate_size": keys.size("feed_forward_length")}
    return own | _attention(keys, rotating_share=1)


def _qwen(keys: _Keys, header: Header) -> Settings:
    heads = keys.size("ssm.time_step_rank")
    layers = range(keys.size("block_count"))
    attends = [f"blk.{layer}.ssm_a" not in header.tensors for layer in layers]
    return _attention(keys, rotating_share=1 / 4) | {
        "model_type": "qwen3_5",
        "layer_types": ["full_attention" if full else "linear_attention" for full in attends],
        "linear_num_value_heads": heads,
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        # Both converters tile them. Only Ollama's says so.
        "value_heads_tiled": bool(keys.get("ssm.v_head_reordered", True)),
        "intermediate_size": None if keys.get("expert_count") else keys.size("feed_forward_length"),
    }


def _qwen_with_experts(keys: _Keys, header: Header) -> Settings:
    keys.require("norm_top_k_prob", True)
    shared = {"shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length")}
    return _qwen(keys, header) | _experts(keys) | shared | {"model_type": "qwen3_5_moe"}


def _kimi(keys: _Keys, header: Header) -> Settings:
    keys.require("expert_gating_func", SIGMOID)
    keys.require("attention.q_lora_rank", 0)
    shared = keys.size("rope.dimension_count")
    return _experts(keys) | {
        "model_type": "kimi_linear",
        "intermediate_size": keys.size("feed_forward_length"),
        "linear_attn_config": {
            "num_heads": _delta_heads(header) or keys.size("attention.head_count"),
            "head_dim": keys.size("kda.head_dim"),
            "short_conv_kernel_size": keys.size("ssm.conv_kernel"),
        },
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": shared,
        "qk_nope_head_dim": keys.size("attention.key_length_mla") - shared,
        "v_head_dim": keys.size("attention.value_length_mla"),
        "num_shared_experts": keys.size("expert_shared_count"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0),
    }


def _glm_ocr(keys: _Keys, header: Header) -> Settings:
    own = {"model_type": "glm_ocr", "intermediate_size": keys.size("feed_forward_length")}
    return own | _attention(keys, keys.number("rope.partial_rotary_factor", 1.0))


def _delta_heads(header: Header) -> int:
    """No key has their number, but each has a row in this matrix."""
    found = (t for name, t in header.tensors.items() if name.endswith(".ssm_beta.weight"))
    return next((tensor.shape[0] for tensor in found), 0)


def _attention(keys: _Keys, rotating_share: float) -> Settings:
    heads = keys.size("attention.head_count")
    size = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    keys.require("attention.value_length", size)
    rotating = keys.size("rope.dimension_count", int(size * rotating_share), at_most=size)
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear")
    scaling = str(keys.get("rope.scaling.type", "linear"))
    return {
        "head_dim": size,
        "num_key_value_heads": max(keys.sizes("attention.head_count_kv", heads)),
        "rope_parameters": {
            "rope_type": "default" if scaling == "none" else scaling,
            "factor": factor or 1.0,
            "rope_theta": keys.number("rope.freq_base", 10000.0),
            "rotary_dim": rotating,
            "mrope_section": keys.get("rope.mrope_section"),
        },
    }


def _experts(keys: _Keys) -> Settings:
    return {
        "num_experts": keys.size("expert_count", at_most=MOST_EXPERTS),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


ARCHITECTURES: dict[str, Callable[[_Keys, Header], Settings]] = {
    "llama": _llama,
    "qwen35": _qwen,
    "qwen35moe": _qwen_with_experts,
    "kimi-linear": _kimi,
    "glmocr": _glm_ocr,
}
