"""Random weights at the published sizes of models that cannot be downloaded everywhere."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from mlx_runner.synthetic import qwen3_5, write_random_model

QWEN = {
    "vocab_size": 248_320,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "tie_word_embeddings": True,
}
SIZES = {
    "qwen3.5-0.8b-random": qwen3_5(**QWEN, hidden_size=1024, intermediate_size=3584),
    "qwen3.5-2b-random": qwen3_5(**QWEN, hidden_size=2048, intermediate_size=6144),
}


def source_of(name: str) -> str:
    """What `load` takes for this name. A random model is written once, in bfloat16."""
    if name not in SIZES:
        return name
    folder = Path(tempfile.gettempdir()) / "mlx-runner-benchmarks" / name
    if not (folder / "tokenizer_config.json").exists():
        # Elsewhere, since a process hands its record of peak memory down to its children.
        with ProcessPoolExecutor(1) as writer:
            writer.submit(write_random_model, folder, SIZES[name]).result()
    return str(folder)
