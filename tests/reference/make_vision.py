"""Write the two checkpoints that see, and the images that they are shown.

The weights are bfloat16, as published, so they are exact in float32 and in Ollama's float16.
"""

import numpy as np
import torch
from common import HERE, added_tokens, folder, write_json
from make_checkpoints import SHARP, Weights, qwen_attention, qwen_linear_attention
from make_tokenizers import (
    LLAMA_PATTERN,
    QWEN_PATTERN,
    VOCABULARY,
    template,
    train_byte_level,
    write_config,
)
from PIL import Image
from safetensors.torch import save_file
from tokenizers import AddedToken

IMAGES = HERE / "vision" / "images"
WIDTH, TOWER_WIDTH = 64, 32
THETA = 100.0  # So low that every rotary pair turns within a small image.
TOWER = {
    "depth": 2,
    "hidden_size": TOWER_WIDTH,
    "intermediate_size": 40,
    "num_heads": 2,
    "out_hidden_size": WIDTH,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
TEXT = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "hidden_act": "silu",
    "attention_bias": False,
    "max_position_embeddings": 16384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}


def images():
    """Blotches under some grain, so that both the large and the small shapes matter."""
    IMAGES.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for name, (width, height) in {
        "odd.png": (131, 77),
        "tall.jpg": (90, 203),
        "speck.png": (5, 3),
        "sliver.webp": (333, 11),
        "page.jpg": (701, 923),
    }.items():
        coarse = rng.integers(0, 256, (height // 20 + 2, width // 20 + 2, 3), np.uint8)
        smooth = np.asarray(Image.fromarray(coarse).resize((width, height)))
        grain = rng.integers(-20, 20, smooth.shape) * (width * height < 20_000)
        picture = Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))
        picture.save(IMAGES / name, quality=30)


def tokenizer(name, pattern, special, end):
    plain = ["<think>", "</think>"]
    first_id = VOCABULARY - len(special) - len(plain)
    trained = train_byte_level(pattern, first_id)
    trained.add_special_tokens(special)
    trained.add_tokens([AddedToken(text, normalized=False, special=False) for text in plain])
    trained.save(str(folder(name) / "tokenizer.json"))
    (folder(name) / "chat_template.jinja").write_text(template(name), encoding="utf-8")
    settings = {"eos_token": end, "tokenizer_class": "PreTrainedTokenizerFast"}
    write_config(name, first_id, special, plain, **settings)
    return added_tokens(name)


def save(name, config, processor, weights):
    tensors = {key: torch.tensor(values).bfloat16() for key, values in weights.tensors.items()}
    save_file(tensors, folder(name) / "model.safetensors", {"format": "pt"})
    write_json(folder(name) / "config.json", config)
    processor |= {"temporal_patch_size": 2, "merge_size": 2}
    write_json(folder(name) / "preprocessor_config.json", processor)


def layer_norm(weights, name, size):
    weights.norm(name, size)
    weights.normal(f"{name}.bias", size, std=0.2)


def convolution(weights, name, *shape):
    weights.normal(f"{name}.weight", *shape, std=np.prod(shape[1:]) ** -0.5)
    weights.normal(f"{name}.bias", shape[0], std=0.2)


def tower_attention(weights, name):
    weights.linear(f"{name}.qkv", 3 * TOWER_WIDTH, TOWER_WIDTH, SHARP, bias=True)
    weights.linear(f"{name}.proj", TOWER_WIDTH, TOWER_WIDTH, bias=True)


def glm_ocr(name):
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant")]
    marks = ["<|begin_of_image|>", "<|end_of_image|>", "<|image|>"]
    special = ["<|endoftext|>", "[gMASK]", "<sop>", *roles, *marks]
    ids = tokenizer(name, LLAMA_PATTERN, special, "<|endoftext|>")
    text = TEXT | {
        "model_type": "glm_ocr_text",
        "eos_token_id": [ids["<|endoftext|>"], ids["<|user|>"]],
        "pad_token_id": ids["<|endoftext|>"],
        "num_hidden_layers": 2,
        "num_nextn_predict_layers": 1,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": THETA,
            "partial_rotary_factor": 1.0,
            "mrope_section": [4, 6, 6],
        },
    }
    vision = TOWER | {"model_type": "glm_ocr_vision", "patch_size": 14, "image_size": 336}
    config = {
        "architectures": ["GlmOcrForConditionalGeneration"],
        "model_type": "glm_ocr",
        "text_config": text,
        "vision_config": vision | {"attention_bias": True, "rms_norm_eps": 1e-5},
        "image_start_token_id": ids["<|begin_of_image|>"],
        "image_end_token_id": ids["<|end_of_image|>"],
        "image_token_id": ids["<|image|>"],
    }
    processor = {
        "image_processor_type": "Glm46VImageProcessor",
        "size": {"shortest_edge": 12544, "longest_edge": 1_000_000},
        "patch_size": 14,
        "image_mean": [0.48, 0.46, 0.41],
        "image_std": [0.27, 0.26, 0.28],
    }

    weights, queries, keys = Weights(seed=11), 4 * 32, 2 * 32
    weights.trunk("model.language_model", text, tied=False)
    for index in range(text["num_hidden_layers"]):
        layer = f"model.language_model.layers.{index}"
        weights.linear(f"{layer}.self_attn.q_proj", queries, WIDTH, SHARP)
        weights.linear(f"{layer}.self_attn.k_proj", keys, WIDTH, SHARP)
        weights.linear(f"{layer}.self_attn.v_proj", keys, WIDTH)
        weights.linear(f"{layer}.self_attn.o_proj", WIDTH, queries)
        weights.linear(f"{layer}.mlp.gate_up_proj", 2 * text["intermediate_size"], WIDTH)
        weights.linear(f"{layer}.mlp.down_proj", WIDTH, text["intermediate_size"])
        weights.norm(f"{layer}.post_self_attn_layernorm", WIDTH)
        weights.norm(f"{layer}.post_mlp_layernorm", WIDTH)
    weights.norm("model.language_model.layers.2.enorm", WIDTH)  # Stands in for the MTP layer.

    convolution(weights, "model.visual.patch_embed.proj", TOWER_WIDTH, 3, 2, 14, 14)
    for index in range(vision["depth"]):
        block = f"model.visual.blocks.{index}"
        tower_attention(weights, f"{block}.attn")
        for part in "qk":
            weights.norm(f"{block}.attn.{part}_norm", TOWER_WIDTH // 2, mean=SHARP)
        for part in "12":
            weights.norm(f"{block}.norm{part}", TOWER_WIDTH)
        weights.mlp(f"{block}.mlp", TOWER_WIDTH, vision["intermediate_size"], bias=True)
    weights.norm("model.visual.post_layernorm", TOWER_WIDTH)
    convolution(weights, "model.visual.downsample", WIDTH, TOWER_WIDTH, 2, 2)
    weights.linear("model.visual.merger.proj", WIDTH, WIDTH)
    layer_norm(weights, "model.visual.merger.post_projection_norm", WIDTH)
    weights.mlp("model.visual.merger", WIDTH, 3 * WIDTH)
    save(name, config, processor, weights)


def qwen_vision(name):
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *marks]
    ids = tokenizer(name, QWEN_PATTERN, special, "<|im_end|>")
    text = TEXT | {
        "model_type": "qwen3_5_text",
        "eos_token_id": ids["<|endoftext|>"],
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": THETA,
            "partial_rotary_factor": 0.5,
            "mrope_interleaved": True,
            "mrope_section": [3, 3, 2],
        },
    }
    vision = TOWER | {"model_type": "qwen3_5", "patch_size": 16, "num_position_embeddings": 36}
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": vision | {"in_channels": 3, "deepstack_visual_indexes": []},
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
        "image_token_id": ids["<|image_pad|>"],
    }
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 4096, "longest_edge": 600_000},
        "patch_size": 16,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }

    weights = Weights(seed=12)
    weights.trunk("model.language_model", text, tied=False, norm_mean=0.0)
    for index, layer_type in enumerate(text["layer_types"]):
        layer = f"model.language_model.layers.{index}"
        if layer_type == "linear_attention":
            qwen_linear_attention(weights, f"{layer}.linear_attn", text)
        else:
            qwen_attention(weights, f"{layer}.self_attn", text)
        weights.mlp(f"{layer}.mlp", WIDTH, text["intermediate_size"])

    convolution(weights, "model.visual.patch_embed.proj", TOWER_WIDTH, 3, 2, 16, 16)
    weights.normal("model.visual.pos_embed.weight", 36, TOWER_WIDTH, std=0.5)
    hidden, square = vision["intermediate_size"], 4 * TOWER_WIDTH
    for index in range(vision["depth"]):
        block = f"model.visual.blocks.{index}"
        tower_attention(weights, f"{block}.attn")
        for part in "12":
            layer_norm(weights, f"{block}.norm{part}", TOWER_WIDTH)
        weights.linear(f"{block}.mlp.linear_fc1", hidden, TOWER_WIDTH, bias=True)
        weights.linear(f"{block}.mlp.linear_fc2", TOWER_WIDTH, hidden, bias=True)
    layer_norm(weights, "model.visual.merger.norm", TOWER_WIDTH)
    weights.linear("model.visual.merger.linear_fc1", square, square, bias=True)
    weights.linear("model.visual.merger.linear_fc2", WIDTH, square, bias=True)
    save(name, config, processor, weights)


if __name__ == "__main__":
    images()
    glm_ocr("glm-ocr")
    qwen_vision("qwen-vision")
