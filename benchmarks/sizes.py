"""Random weights at the published sizes of models that cannot be downloaded everywhere."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from mlx_runner.synthetic import SMALL, qwen3_5, write_random_model

FOLDER = Path(tempfile.gettempdir()) / "mlx-runner-benchmarks"
QWEN = {
    "vocab_size": 248_320,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "tie_word_embeddings": True,
}
LLAMA = {
    "vocab_size": 128_256,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
SIZES = {
    "qwen3.5-0.8b-random": qwen3_5(**QWEN, hidden_size=1024, intermediate_size=3584),
    "qwen3.5-2b-random": qwen3_5(**QWEN, hidden_size=2048, intermediate_size=6144),
    "llama3.2-1b-random": SMALL["llama"] | LLAMA | {"hidden_size": 2048, "intermediate_size": 8192},
}


def source_of(name: str) -> str:
    """What `load` takes for this name. A random model is written once, in bfloat16."""
    if name not in SIZES:
        return name
    folder = FOLDER / name
    if not (folder / "tokenizer_config.json").exists():
        # Elsewhere, since a process hands its record of peak memory down to its children.
        with ProcessPoolExecutor(1) as writer:
            writer.submit(write_random_model, folder, SIZES[name]).result()
    return str(folder)
