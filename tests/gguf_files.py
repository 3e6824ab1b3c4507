"""GGUF files in llama.cpp's layout, written by the `gguf` package from a model's folder.

Nothing here comes from mlx_runner. `reference/make_gguf.py` has llama.cpp run these very files.
"""

import base64
import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

FIXTURES = Path(__file__).parent / "reference" / "gguf"

Type, Kind = gguf.GGMLQuantizationType, gguf.TokenType

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen3_5": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe": gguf.MODEL_ARCH.QWEN35MOE,
    "kimi_linear": gguf.MODEL_ARCH.KIMI_LINEAR,
}


def recorded(name):
    """What a peer answered."""
    return json.loads((FIXTURES / f"{name}.json").read_text())


def write_gguf(path, metadata, tensors, **writer_options):
    """A tensor is an array of floats, or a pair of bytes and their type."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **writer_options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_gguf(path):
    """The metadata, and the tensors as the `gguf` package decodes them."""
    reader = gguf.GGUFReader(path)
    metadata = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    return metadata, tensors


def quantized(tensors, kind):
    """Every matrix that whole blocks fit, as `llama-quantize` would choose."""

    def fits(name, values):
        is_kept = "conv1d" in name or "gate_inp" in name or not name.endswith("weight")
        return values.ndim > 1 and not is_kept and values.shape[-1] % 32 == 0

    return {n: (gguf.quantize(v, kind), kind) if fits(n, v) else v for n, v in tensors.items()}


def converted(folder):
    """The metadata and the float32 tensors of a folder in its makers' layout."""
    config = read_config(folder)
    stored = {}
    for path in sorted(folder.glob("*.safetensors")):
        stored |= load_file(path)
    metadata = settings(config) | vocabulary(folder, config)
    return metadata, dict(renamed(stored, config))


def with_kimi_heads_equal(folder):
    """llama.cpp wants as many attention heads as delta heads, so the tiny Kimi loses one."""
    metadata, tensors = converted(folder)
    config = read_config(folder)
    heads, kept = config["num_attention_heads"], config["linear_attn_config"]["num_heads"]
    for layer in config["linear_attn_config"]["full_attn_layers"]:
        for part, axis in (("q", 0), ("k_b", 0), ("v_b", 0), ("output", 1)):
            name = f"blk.{layer - 1}.attn_{part}.weight"
            tensors[name] = np.concatenate(np.split(tensors[name], heads, axis)[:kept], axis)
    return metadata | {"kimi-linear.attention.head_count": kept}, tensors


def as_peers_take_it(folder, scratch):
    """A tiny Qwen without its stand-in for vision, and with keys cut to the size of its values."""
    config = json.loads((folder / "config.json").read_text())
    if not config.pop("vision_config", None):
        return folder
    copy, text = shutil.copytree(folder, scratch / f"{folder.name}-square"), config["text_config"]
    old, new = text["linear_key_head_dim"], text["linear_value_head_dim"]
    key_rows, tensors = 2 * text["linear_num_key_heads"] * old, {}
    for name, values in load_file(copy / "model.safetensors").items():
        if "in_proj_qkv" in name or "conv1d" in name:
            values = values[[r for r in range(len(values)) if r >= key_rows or r % old < new]]
        if "visual" not in name:
            tensors[name] = values
    save_file(tensors, copy / "model.safetensors")
    text["linear_key_head_dim"] = new
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def hard_text():
    """Many scripts, code, and the places where the rules for splitting words differ."""
    return (FIXTURES.parent / "corpus.txt").read_text("utf-8") + (
        "I'M sure they'LL say it's 1234567.89% of HTTPServer's camelCase\r\n\r\n  \t x  \n"
        "def f(x):\n\treturn x**2 + a[i]->b | ~c  # $5 <= 10^3 `q`\n\n\n    y = {'k': None};\n"
        "cafe\u0301 नमस्ते दुनिया ภาษาไทย مرحبا ١٢٣٤ "
        "你好，世界abc漢字 カタカナ 한국어 Привет ½ 👩‍👩‍👧 🙂\u00a0"
        "<think> <s>[INST]</s> x<|im_end|>y <|eot_id|> trailing   "
    )


def read_config(folder):
    whole = json.loads((folder / "config.json").read_text())
    return whole.get("text_config", {}) | whole


def settings(c):
    name = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[c["model_type"]]]
    own = {
        "block_count": c["num_hidden_layers"],
        "context_length": c.get("model_max_length") or c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c.get("intermediate_size"),
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": c["head_dim"],
        "attention.value_length": c["head_dim"],
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
        "rope.freq_base": float(c.get("rope_parameters", c)["rope_theta"]),
        "rope.dimension_count": c["head_dim"],
        "expert_count": c.get("num_experts"),
        "expert_used_count": c.get("num_experts_per_tok") or c.get("num_experts_per_token"),
        "expert_feed_forward_length": c.get("moe_intermediate_size"),
    }
    if name.startswith("qwen"):
        own |= {
            "rope.dimension_count": c["head_dim"] // 4,
            "rope.dimension_sections": [*c["rope_parameters"]["mrope_section"], 0],
            "full_attention_interval": c["full_attention_interval"],
            "ssm.conv_kernel": c["linear_conv_kernel_dim"],
            "ssm.state_size": c["linear_key_head_dim"],
            "ssm.group_count": c["linear_num_key_heads"],
            "ssm.time_step_rank": c["linear_num_value_heads"],
            "ssm.inner_size": c["linear_num_value_heads"] * c["linear_value_head_dim"],
            "expert_shared_feed_forward_length": c.get("shared_expert_intermediate_size"),
        }
    if name == "kimi-linear":
        linear, shared = c["linear_attn_config"], c["qk_rope_head_dim"]
        attends = [n + 1 in linear["full_attn_layers"] for n in range(c["num_hidden_layers"])]
        own |= {
            "attention.head_count_kv": list(map(int, attends)),
            "attention.key_length": c["kv_lora_rank"] + shared,
            "attention.value_length": c["kv_lora_rank"],
            "attention.key_length_mla": c["qk_nope_head_dim"] + shared,
            "attention.value_length_mla": c["v_head_dim"],
            "attention.kv_lora_rank": c["kv_lora_rank"],
            "rope.dimension_count": shared,
            "ssm.conv_kernel": linear["short_conv_kernel_size"],
            "kda.head_dim": linear["head_dim"],
            "leading_dense_block_count": c["first_k_dense_replace"],
            "expert_shared_count": c["num_shared_experts"],
            "expert_weights_scale": c["routed_scaling_factor"],
            "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        }
    return {"general.architecture": name} | {f"{name}.{key}": v for key, v in own.items()}


# Tensors


def renamed(stored, c):
    names = gguf.get_tensor_name_map(ARCHITECTURES[c["model_type"]], c["num_hidden_layers"])
    family = {"llama": _llama, "kimi_linear": _kimi}.get(c["model_type"], _qwen)
    text = {n: v for n, v in stored.items() if "visual" not in n and "mtp" not in n}
    for name, values in family({n.replace("language_model.", ""): v for n, v in text.items()}, c):
        name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        yield names.get_name(name, (".weight", ".bias")) or name, values


def _llama(stored, c):
    size = c["head_dim"]
    for name, values in stored.items():
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 2, size // 2, *values.shape[1:]).swapaxes(1, 2)
        yield name, values.reshape(stored[name].shape)
    if scaling := c.get("rope_scaling"):
        wavelengths = 2 * np.pi * c["rope_theta"] ** (np.arange(0, size, 2) / size)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        turns = scaling["original_max_position_embeddings"] / wavelengths
        smooth = ((turns - low) / (high - low)).clip(0, 1)
        yield "rope_freqs.weight", np.float32(1 / ((1 - smooth) / scaling["factor"] + smooth))


def _qwen(stored, c):
    key_heads, heads = c["linear_num_key_heads"], c["linear_num_value_heads"]
    key_rows = 2 * key_heads * c["linear_key_head_dim"]

    def tiled(rows):
        grouped = rows.reshape(key_heads, heads // key_heads, -1, *rows.shape[1:])
        return grouped.swapaxes(0, 1).reshape(rows.shape)

    for name, values in stored.items():
        if "in_proj_qkv" in name or "conv1d" in name:
            values = np.concatenate([values[:key_rows], tiled(values[key_rows:])]).squeeze()
        elif re.search("in_proj_[zab]|dt_bias|A_log", name):
            values = tiled(-np.exp(values) if "A_log" in name else values)
        elif "out_proj" in name:
            values = tiled(values.T).T
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            values = values + 1
        elif "shared_expert_gate" in name:
            values = values[0]
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                yield name.replace("gate_up", part) + ".weight", half
        else:
            yield name + ".weight" * name.endswith("down_proj"), values


def _kimi(stored, c):
    for name, values in stored.items():
        if expert := re.search(r"experts\.(\d+)\.", name):
            if expert[1] == "0":
                each = [name.replace(expert[0], f"experts.{e}.") for e in range(c["num_experts"])]
                yield name.replace(expert[0], "experts."), np.stack([stored[n] for n in each])
        elif "kv_b_proj" in name:
            maps = values.reshape(c["num_attention_heads"], -1, c["kv_lora_rank"])
            yield name.replace("kv_b", "k_b"), maps[:, : c["qk_nope_head_dim"]].swapaxes(1, 2)
            yield name.replace("kv_b", "v_b"), maps[:, c["qk_nope_head_dim"] :]
        else:
            yield name, -np.exp(values) if "A_log" in name else values


# Vocabularies


def vocabulary(folder, c):
    options = json.loads((folder / "tokenizer_config.json").read_text())
    if (folder / "tokenizer.model").exists():
        own = sentencepiece_vocabulary(folder / "tokenizer.model")
    elif (folder / "tiktoken.model").exists():
        own = _tiktoken_vocabulary(folder / "tiktoken.model")
    else:
        model = json.loads((folder / "tokenizer.json").read_text())["model"]
        merges = [m if isinstance(m, str) else " ".join(m) for m in model["merges"]]
        own = {"tokens": sorted(model["vocab"], key=model["vocab"].get), "merges": merges}
        own |= {"model": "gpt2", "pre": "llama-bpe" if c["model_type"] == "llama" else "qwen35"}
    tokens = own["tokens"]
    kinds = own.setdefault("token_type", [int(Kind.NORMAL)] * len(tokens))
    for token in range(len(tokens), c["vocab_size"]):
        tokens.append(f"[PAD{token}]")
        kinds.append(int(Kind.UNUSED))
        own.get("scores", []).append(-1000.0)
    for token, added in options.get("added_tokens_decoder", {}).items():
        if kinds[int(token)] != Kind.UNKNOWN:
            is_control = added["special"] or added["content"].startswith("<|")
            kinds[int(token)] = int(Kind.CONTROL if is_control else Kind.USER_DEFINED)
            tokens[int(token)] = added["content"]
    for role in ("bos", "eos"):
        if name := options.get(f"{role}_token"):
            own[f"{role}_token_id"] = tokens.index(name)
    own["add_bos_token"] = c["model_type"] == "llama"
    template = options.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text()
    return tokenizer_keys(own) | {"tokenizer.chat_template": template}


def tokenizer_keys(own):
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def sentencepiece_vocabulary(path):
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_file=str(path))
    ids = range(model.get_piece_size())
    tests = {Kind.UNKNOWN: model.is_unknown, Kind.CONTROL: model.is_control}
    tests |= {Kind.BYTE: model.is_byte, Kind.NORMAL: lambda token: True}
    return {
        "model": "llama",
        "tokens": [model.id_to_piece(token) for token in ids],
        "scores": [model.get_score(token) for token in ids],
        "token_type": [next(int(k) for k, test in tests.items() if test(token)) for token in ids],
    }


def _tiktoken_vocabulary(path):
    """A token's merge is the last step of encoding it with the tokens that come before it."""
    pieces = [base64.b64decode(line.split()[0]) for line in path.read_text().splitlines()]
    ranks, letters = (
        {piece: rank for rank, piece in enumerate(pieces)},
        gguf.vocab.bytes_to_unicode(),
    )

    def spelled(piece):
        return "".join(letters[byte] for byte in piece)

    merges = []
    for piece in pieces:
        parts = [bytes([byte]) for byte in piece]
        while len(parts) > 2:
            pairs = range(len(parts) - 1)
            at = min(pairs, key=lambda i: ranks.get(parts[i] + parts[i + 1], len(ranks)))
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        if len(parts) == 2:
            merges.append(" ".join(map(spelled, parts)))
    tokens = list(map(spelled, pieces))
    return {"model": "gpt2", "pre": "kimi-k2", "tokens": tokens, "merges": merges}
