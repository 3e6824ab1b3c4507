"""The table's GGUF files. Ollama converts and quantises them, so each is in the layout it likes.

python benchmarks/gguf_models.py    # writes those that are missing, and prints their paths
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from sizes import FOLDER, SIZES, source_of

from mlx_runner.checkpoints.locate import locate
from mlx_runner.checkpoints.ollama import Manifest

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.reference.gguf_peers import ollama

SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
FILES = {
    "smol-q8": (SMOLLM2, "q8_0"),
    "smol-q4": (SMOLLM2, "q4_K_M"),
    "qwen-q8": ("qwen3.5-0.8b-random", "q8_0"),
    "llama-q4": ("llama3.2-1b-random", "q4_K_M"),
}


def gguf_file(name: str) -> Path:
    path = FOLDER / f"{name}.gguf"
    if not path.exists():
        if not shutil.which("ollama"):
            sys.exit(f"There is no ollama on the PATH to write {path.name}.")
        FOLDER.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            convert(*FILES[name], Path(scratch)).rename(path)
    return path


def convert(source: str, quantization: str, scratch: Path) -> Path:
    folder, store = scratch / "model", scratch / "store"
    shutil.copytree(locate(SMOLLM2).path, folder)  # Ollama refuses the links of the Hub's cache.
    if source in SIZES:
        swap_in_random_model(folder, source)
    with ollama(store) as server:
        server.create("model", f"FROM {folder}", "-q", quantization)
    return Manifest(next(store.glob("manifests/*/*/*/*"))).blobs()["model"][0]


def swap_in_random_model(folder: Path, name: str) -> None:
    """SmolLM2's tokenizer stays, so that a prompt is as many tokens as it is to a real model."""
    shutil.copyfile(Path(source_of(name), "model.safetensors"), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(published_form(SIZES[name])))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    # Ollama would fill the gap with special tokens, and search every prompt for each of them.
    vocabulary |= {f"Ġword{id}": id for id in range(len(vocabulary), SIZES[name]["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def published_form(config: dict) -> dict:
    """The config with the keys that Ollama reads and we do not need."""
    if config["model_type"] == "llama":
        return config | {"architectures": ["LlamaForCausalLM"]}
    period = ["linear_attention"] * (config["full_attention_interval"] - 1) + ["full_attention"]
    sections = {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    text = config | {
        "layer_types": period * (config["num_hidden_layers"] // len(period)),
        "rope_parameters": config["rope_parameters"] | sections,
    }
    whole = {key: config[key] for key in ("model_type", "tie_word_embeddings")}
    return whole | {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": text}


if __name__ == "__main__":
    for name in FILES:
        print(gguf_file(name), flush=True)
