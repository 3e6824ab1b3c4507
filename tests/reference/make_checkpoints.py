"""Write the float32 checkpoints: configs and random weights in the published layouts."""

import numpy as np
from common import added_tokens, folder, write_json
from safetensors.numpy import save_file

SHARP = 1.5  # Gain on queries and keys, so that attention singles out a few positions.
LOGIT_SPREAD = 2.5


class Weights:
    """Seeded random tensors, scaled so that activations stay near 1."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.tensors = {}

    def put(self, name, values):
        self.tensors[name] = np.ascontiguousarray(values, dtype=np.float32)

    def normal(self, name, *shape, mean=0.0, std=1.0):
        self.put(name, self.rng.normal(mean, std, shape))

    def linear(self, name, rows, columns, gain=1.0, bias=False):
        self.normal(f"{name}.weight", rows, columns, std=gain / columns**0.5)
        if bias:
            self.normal(f"{name}.bias", rows, std=0.2)

    def norm(self, name, size, mean=1.0):
        self.normal(f"{name}.weight", size, mean=mean, std=0.2)

    def mlp(self, name, hidden, width, bias=False, parts=("gate_proj", "up_proj", "down_proj")):
        gate, up, down = parts
        self.linear(f"{name}.{gate}", width, hidden, bias=bias)
        self.linear(f"{name}.{up}", width, hidden, bias=bias)
        self.linear(f"{name}.{down}", hidden, width, gain=0.6, bias=bias)

    def decay(self, name, *shape):
        """A_log, from heads that forget within a few tokens to heads that hardly decay."""
        rates = self.rng.permutation(np.linspace(-6, 0, np.prod(shape)))
        self.put(name, rates.reshape(shape) + self.rng.normal(0, 0.3, shape))

    def trunk(self, prefix, config, tied, norm_mean=1.0):
        """The embedding, the head and the norms around the blocks."""
        vocabulary, hidden = config["vocab_size"], config["hidden_size"]
        gain = LOGIT_SPREAD if tied else hidden**0.5
        self.linear(f"{prefix}.embed_tokens", vocabulary, hidden, gain)
        if not tied:
            self.linear("lm_head", vocabulary, hidden, LOGIT_SPREAD)
        self.norm(f"{prefix}.norm", hidden, norm_mean)
        for index in range(config["num_hidden_layers"]):
            for name in ("input_layernorm", "post_attention_layernorm"):
                self.norm(f"{prefix}.layers.{index}.{name}", hidden, norm_mean)


def save(name, config, weights, shards=1):
    path, tensors, metadata = folder(name), weights.tensors, {"format": "pt"}
    write_json(path / "config.json", dict(sorted(config.items())))
    if shards == 1:
        save_file(tensors, path / "model.safetensors", metadata)
        return
    weight_map = {}
    for number, keys in enumerate(np.array_split(sorted(tensors), shards), 1):
        file = f"model-{number:05d}-of-{shards:05d}.safetensors"
        save_file({key: tensors[key] for key in keys.tolist()}, path / file, metadata)
        weight_map |= dict.fromkeys(keys.tolist(), file)
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    write_json(path / "model.safetensors.index.json", index)


LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "torch_dtype": "float32",
}


def llama_weights(config, seed):
    weights, hidden = Weights(seed), config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    bias = config["attention_bias"]
    weights.trunk("model", config, config["tie_word_embeddings"])
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        weights.linear(f"{layer}.self_attn.q_proj", queries, hidden, SHARP, bias)
        weights.linear(f"{layer}.self_attn.k_proj", keys, hidden, SHARP, bias)
        weights.linear(f"{layer}.self_attn.v_proj", keys, hidden, bias=bias)
        weights.linear(f"{layer}.self_attn.o_proj", hidden, queries, bias=bias)
        weights.mlp(f"{layer}.mlp", hidden, config["intermediate_size"], config["mlp_bias"])
    return weights


def llama():
    ids = added_tokens("llama")
    ends = {
        "bos_token_id": ids["<|begin_of_text|>"],
        "eos_token_id": [ids["<|end_of_text|>"], ids["<|eom_id|>"], ids["<|eot_id|>"]],
    }
    config = {
        **LLAMA,
        **ends,
        "vocab_size": 384,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "attention_bias": False,
        "mlp_bias": False,
        "tie_word_embeddings": True,
        # Of the eight frequencies, three are kept, one is blended and four are divided.
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 384,
        },
    }
    save("llama", config, llama_weights(config, seed=1), shards=2)
    write_json(folder("llama") / "generation_config.json", ends)


def llama_odd():
    config = {
        **LLAMA,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "vocab_size": 389,
        "hidden_size": 40,
        "intermediate_size": 70,
        "num_hidden_layers": 2,
        # transformers requires a head count that divides the hidden size.
        "num_attention_heads": 10,
        "num_key_value_heads": 2,
        "head_dim": 10,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
        "rope_scaling": None,
    }
    save("llama-odd", config, llama_weights(config, seed=2))


def qwen_linear_attention(weights, name, text):
    hidden, heads = text["hidden_size"], text["linear_num_value_heads"]
    values = heads * text["linear_value_head_dim"]
    channels = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + values
    weights.linear(f"{name}.in_proj_qkv", channels, hidden)
    weights.linear(f"{name}.in_proj_z", values, hidden)
    weights.linear(f"{name}.in_proj_a", heads, hidden)
    weights.linear(f"{name}.in_proj_b", heads, hidden)
    weights.normal(f"{name}.conv1d.weight", channels, 1, text["linear_conv_kernel_dim"], std=0.5)
    weights.decay(f"{name}.A_log", heads)
    weights.normal(f"{name}.dt_bias", heads, mean=-0.5, std=0.5)
    weights.norm(f"{name}.norm", text["linear_value_head_dim"])
    weights.linear(f"{name}.out_proj", hidden, values, gain=0.7)


def qwen_attention(weights, name, text):
    hidden, size = text["hidden_size"], text["head_dim"]
    queries, keys = text["num_attention_heads"] * size, text["num_key_value_heads"] * size
    weights.linear(f"{name}.q_proj", 2 * queries, hidden)
    weights.linear(f"{name}.k_proj", keys, hidden)
    weights.linear(f"{name}.v_proj", keys, hidden)
    weights.linear(f"{name}.o_proj", hidden, queries, gain=3.0)
    weights.norm(f"{name}.q_norm", size, mean=SHARP - 1)
    weights.norm(f"{name}.k_norm", size, mean=SHARP - 1)


def qwen_experts(weights, name, text):
    hidden, width, count = text["hidden_size"], text["moe_intermediate_size"], text["num_experts"]
    weights.linear(f"{name}.gate", count, hidden, gain=1.5)
    weights.normal(f"{name}.experts.gate_up_proj", count, 2 * width, hidden, std=hidden**-0.5)
    weights.normal(f"{name}.experts.down_proj", count, hidden, width, std=0.6 * width**-0.5)
    weights.mlp(f"{name}.shared_expert", hidden, text["shared_expert_intermediate_size"])
    weights.linear(f"{name}.shared_expert_gate", 1, hidden)


def qwen(name, seed, experts):
    kind, tied, hidden = "qwen3_5_moe" if experts else "qwen3_5", not experts, 64
    text = {
        "model_type": f"{kind}_text",
        "dtype": "float32",
        "mamba_ssm_dtype": "float32",
        "eos_token_id": added_tokens(name)["<|endoftext|>"],
        "vocab_size": 384,
        "hidden_size": hidden,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 8192,
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "mlp_only_layers": [],
        "attention_bias": False,
        "attn_output_gate": True,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
        },
    }
    if experts:
        text |= {
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
        }
    else:
        text |= {"intermediate_size": 128, "tie_word_embeddings": True}
    config = {
        "architectures": [f"Qwen3_5{'Moe' if experts else ''}ForConditionalGeneration"],
        "model_type": kind,
        "tie_word_embeddings": tied,
        "text_config": dict(sorted(text.items())),
        "vision_config": {
            "model_type": kind,
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_heads": 2,
            "num_position_embeddings": 4,
            "out_hidden_size": hidden,
        },
    }

    weights = Weights(seed)
    weights.trunk("model.language_model", text, tied, norm_mean=0.0)  # The loader adds 1.
    for index, layer_type in enumerate(text["layer_types"]):
        layer = f"model.language_model.layers.{index}"
        if layer_type == "linear_attention":
            qwen_linear_attention(weights, f"{layer}.linear_attn", text)
        else:
            qwen_attention(weights, f"{layer}.self_attn", text)
        if experts:
            qwen_experts(weights, f"{layer}.mlp", text)
        else:
            weights.mlp(f"{layer}.mlp", hidden, text["intermediate_size"])
    # Stand-ins for the parts that a text-only loader has to skip.
    weights.normal("model.visual.pos_embed.weight", 4, 16)
    weights.norm("model.visual.blocks.0.norm1", 16)
    weights.norm("mtp.norm", hidden, mean=0.0)
    weights.norm("mtp.layers.0.input_layernorm", hidden, mean=0.0)
    save(name, config, weights)


def kimi_delta_attention(weights, name, config):
    hidden, linear = config["hidden_size"], config["linear_attn_config"]
    heads, size = linear["num_heads"], linear["head_dim"]
    width, kernel = heads * size, linear["short_conv_kernel_size"]
    for part in "qkv":
        weights.linear(f"{name}.{part}_proj", width, hidden)
        weights.normal(f"{name}.{part}_conv1d.weight", width, 1, kernel, std=0.5)
    for gate in "fg":
        weights.linear(f"{name}.{gate}_a_proj", size, hidden)
        weights.linear(f"{name}.{gate}_b_proj", width, size)
    weights.linear(f"{name}.b_proj", heads, hidden)
    weights.decay(f"{name}.A_log", 1, 1, heads, 1)
    weights.normal(f"{name}.dt_bias", width, mean=-0.5)
    weights.norm(f"{name}.o_norm", size)
    weights.linear(f"{name}.o_proj", hidden, width)


def kimi_latent_attention(weights, name, config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    rank, value = config["kv_lora_rank"], config["v_head_dim"]
    private, shared = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    weights.linear(f"{name}.q_proj", heads * (private + shared), hidden, SHARP**2)
    weights.linear(f"{name}.kv_a_proj_with_mqa", rank + shared, hidden)
    # A large latent makes its norm's epsilon, on which the peers differ, irrelevant.
    weights.tensors[f"{name}.kv_a_proj_with_mqa.weight"][:rank] *= 8
    weights.norm(f"{name}.kv_a_layernorm", rank)
    weights.linear(f"{name}.kv_b_proj", heads * (private + value), rank)
    weights.linear(f"{name}.o_proj", hidden, heads * value, gain=2.0)


def kimi_experts(weights, name, config):
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    weights.linear(f"{name}.gate", config["num_experts"], hidden)
    weights.normal(f"{name}.gate.e_score_correction_bias", config["num_experts"], std=0.1)
    for expert in range(config["num_experts"]):
        weights.mlp(f"{name}.experts.{expert}", hidden, width, parts=("w1", "w3", "w2"))
    weights.mlp(f"{name}.shared_experts", hidden, width * config["num_shared_experts"])


def kimi():
    ids = added_tokens("kimi")
    config = {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "dtype": "float32",
        "bos_token_id": ids["[BOS]"],
        "eos_token_id": ids["<|im_end|>"],
        "pad_token_id": ids["[PAD]"],
        "vocab_size": 384,
        "hidden_size": 64,
        "hidden_act": "silu",
        "intermediate_size": 128,
        "rms_norm_eps": 1e-5,
        "model_max_length": 8192,
        "tie_word_embeddings": False,
        "num_hidden_layers": 4,
        "num_nextn_predict_layers": 0,
        "linear_attn_config": {
            "full_attn_layers": [3],
            "head_dim": 32,
            "kda_layers": [1, 2, 4],
            "num_heads": 3,
            "short_conv_kernel_size": 4,
        },
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 16,  # Hidden size over heads, as published: no layer has heads of this size.
        "kv_lora_rank": 64,
        "q_lora_rank": None,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "mla_use_nope": True,
        "rope_scaling": None,
        "rope_theta": 10000.0,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "moe_intermediate_size": 32,
        "moe_renormalize": True,
        "moe_router_activation_func": "sigmoid",
        "num_experts": 8,
        "num_experts_per_token": 3,
        "num_shared_experts": 1,
        "num_expert_group": 1,
        "topk_group": 1,
        "use_grouped_topk": True,
        "routed_scaling_factor": 2.446,
    }
    weights = Weights(seed=5)
    weights.trunk("model", config, tied=False)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        if index + 1 in config["linear_attn_config"]["kda_layers"]:
            kimi_delta_attention(weights, f"{layer}.self_attn", config)
        else:
            kimi_latent_attention(weights, f"{layer}.self_attn", config)
        if index < config["first_k_dense_replace"]:
            weights.mlp(f"{layer}.mlp", config["hidden_size"], config["intermediate_size"])
        else:
            kimi_experts(weights, f"{layer}.block_sparse_moe", config)
    save("kimi", config, weights)


if __name__ == "__main__":
    llama()
    llama_odd()
    qwen("qwen", seed=3, experts=False)
    qwen("qwen-moe", seed=4, experts=True)
    kimi()
