"""Have mlx-vlm and Ollama convert the checkpoints that see."""

import shutil

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from common import CHECKPOINTS, HERE, folder, read_json, write_json
from gguf_peers import ollama
from make_seen import PROCESSORS, prompt
from mlx_vlm.quant_utils import quantize_model
from mlx_vlm.utils import load_model, save_weights, skip_multimodal_module

CASE = "two"


def mlx_community(name):
    """Four bits for the text model. The log-probabilities are mlx-vlm's own, in float32."""
    source, target = CHECKPOINTS / name, folder(f"{name}-4bit")
    model, config = quantize_model(
        load_model(source, strict=False),  # It looks for the MTP layer only at index 16.
        read_json(source / "config.json"),
        group_size=32,
        bits=4,
        quant_predicate=lambda path, *_, **__: not skip_multimodal_module(path),
    )
    save_weights(target, model)
    write_json(target / "config.json", config)
    for pattern in ("tokenizer*", "chat_template.jinja", "preprocessor_config.json"):
        for file in source.glob(pattern):
            shutil.copy(file, target)

    model.set_dtype(mx.float32)
    given = prompt(name, read_json(HERE / "vision" / "chats.json")[CASE])
    ids, pixels, grids = (
        mx.array(given[key].numpy()) for key in ("input_ids", "pixel_values", "image_grid_thw")
    )
    logprobs = nn.log_softmax(model(ids, pixels, image_grid_thw=grids).logits[0, -1:])
    arrays = {f"{CASE}.prompt": np.array(ids[0]), f"{CASE}.logprobs": np.array(logprobs)}
    np.savez_compressed(target / "seen.npz", **arrays)


def ollama_store():
    store = HERE / "vision" / "ollama"
    shutil.rmtree(store, ignore_errors=True)
    with ollama(store) as server:
        for name in PROCESSORS:
            server.create(name, f"FROM {CHECKPOINTS / name}")
    used = "".join(path.read_text() for path in store.glob("manifests/*/*/*/*"))
    for blob in store.glob("blobs/*"):
        if blob.name.removeprefix("sha256-") not in used:
            blob.unlink()


if __name__ == "__main__":
    for name in PROCESSORS:
        mlx_community(name)
    ollama_store()
