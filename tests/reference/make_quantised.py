"""Convert the float32 checkpoints with mlx-lm's own quantiser, keeping the scales in float32."""

import shutil

from common import CHECKPOINTS, QUANTISED, folder
from mlx_lm.utils import load_model, quantize_model, save_config, save_model

COPIED = ["tokenizer*", "tiktoken.model", "chat_template.jinja", "generation_config.json"]

# Module: (bits, group size), or None to leave it in float32. The rest get 4 bits in groups of 32.
MIXED = {
    "model.embed_tokens": (6, 64),
    "model.layers.0.self_attn.q_proj": (3, 32),
    "model.layers.0.self_attn.k_proj": (5, 64),
    "model.layers.0.self_attn.v_proj": (8, 32),
    "model.layers.0.mlp.down_proj": (4, 128),
    "model.layers.1.self_attn.o_proj": (5, 32),
    "model.layers.1.mlp.gate_proj": (2, 32),
    "model.layers.1.mlp.up_proj": (6, 32),
    "model.layers.1.mlp.down_proj": (3, 64),
    "model.layers.2.self_attn.k_proj": None,
    "model.layers.2.self_attn.o_proj": (2, 64),
    "model.layers.2.mlp.down_proj": (8, 128),
}


def mixed(path, _module):
    if path not in MIXED:
        return True
    if MIXED[path] is None:
        return False
    bits, group_size = MIXED[path]
    return {"group_size": group_size, "bits": bits}


def convert(name, source):
    model, config = load_model(source)
    predicate = mixed if name == "llama-mixed" else None
    model, config = quantize_model(model, config, group_size=32, bits=4, quant_predicate=predicate)
    save_model(folder(name), model)
    save_config(config, folder(name) / "config.json")
    for pattern in COPIED:
        for file in source.glob(pattern):
            shutil.copy(file, folder(name))


if __name__ == "__main__":
    for name, source in QUANTISED.items():
        convert(name, CHECKPOINTS / source)
