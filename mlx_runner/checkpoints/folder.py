"""A model's folder in the Hub's layout: which files hold what."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_runner.checkpoints.catalog import Card
from mlx_runner.checkpoints.config import Config, read_json
from mlx_runner.errors import LoadError

INDEX = "model.safetensors.index.json"
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tiktoken.model")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    generation: dict[str, Any]  # The makers' advice on sampling, and on where to stop.
    card: Card | None = None

    @classmethod
    def open(cls, folder: Path, card: Card | None = None) -> "Checkpoint":
        config = Config.read(folder / "config.json")
        generation = read_json(folder / "generation_config.json", optional=True)
        return cls(folder.absolute(), config, generation, card)


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights, whether or not they are there."""
    if not (folder / INDEX).exists() or (folder / "model.safetensors").exists():
        single = folder / "model.safetensors"
        return [single] if single.exists() else sorted(folder.glob("[!.]*.safetensors")) or [single]
    places = read_json(folder / INDEX).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise LoadError(f"{folder / INDEX} should map tensors to files in its own folder.")
    return [folder / name for name in names]


def tokenizer_file(folder: Path) -> Path | None:
    return next((folder / name for name in TOKENIZERS if (folder / name).exists()), None)
