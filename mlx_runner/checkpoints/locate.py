"""From what the user typed to a checkpoint on disk.

A worker cannot start until this is done, so the GGUF reader, which brings NumPy, is imported only
for a GGUF, here and in the modules that this one imports.
"""

import difflib
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_runner.checkpoints import hub_cache, ollama
from mlx_runner.checkpoints.catalog import Card, cards, find_card
from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.checkpoints.hub_cache import HubName
from mlx_runner.errors import LoadError

if TYPE_CHECKING:
    from mlx_runner.checkpoints.gguf import GgufCheckpoint


def locate(source: str | os.PathLike[str]) -> Checkpoint:
    """A model is downloaded only if no copy of it is here."""
    if checkpoint := find_here(source):
        return checkpoint
    from mlx_runner.checkpoints import hub

    name = os.fspath(source)
    return _open(hub.download(hub_name(name)), find_card(name))


def find_here(source: str | os.PathLike[str]) -> Checkpoint | None:
    """A path, else a model in Ollama's store, else one in the Hub's cache."""
    name = os.fspath(source)
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown ~user)
    if os.path.exists(path):  # noqa: PTH110 (and on a name that is too long)
        return _open(Path(path))
    is_path = name.startswith(("/", ".", "~")) or (name.endswith(".gguf") and ":" not in name)
    if is_path or not isinstance(source, str):
        raise LoadError(f"There is no {'file' if name.endswith('.gguf') else 'folder'} {name}.")
    card = find_card(name)
    if manifest := ollama.find(name):
        return _with_card_beneath(manifest.open(), card)
    downloaded = hub_cache.downloaded(hub_name(name))
    return _open(downloaded, card) if downloaded else None


def hub_name(name: str) -> HubName:
    """Where a catalog name or a Hub id is downloaded from."""
    card = find_card(name)
    if found := HubName.parse(card.source if card else name):
        return found
    known = dict.fromkeys([*(manifest.name for manifest in ollama.manifests()), *cards()])
    if near := difflib.get_close_matches(name.lower(), known, n=4):
        raise LoadError(f"Unknown model {name!r}. Did you mean {' or '.join(near)}?")
    raise LoadError(
        f"Unknown model {name!r}. Give a folder, a GGUF file, a Hub id (owner/name), "
        f"or one of: {', '.join(known)}."
    )


def _open(path: Path, card: Card | None = None) -> Checkpoint:
    if path.is_dir():
        if not (path / "config.json").exists() and (file := next(path.glob("*.gguf"), None)):
            raise LoadError(f"{path} has no config.json. Name a GGUF file in it, such as {file}.")
        return Checkpoint.open(path, card)
    from mlx_runner.checkpoints.gguf import GgufCheckpoint
    from mlx_runner.checkpoints.gguf.header import is_gguf

    if path.suffix in (".json", ".safetensors") and not is_gguf(path):
        raise LoadError(f"{path} is a file. Give the model's folder, which holds its config.json.")
    return replace(GgufCheckpoint.from_file(path), card=card)


def _with_card_beneath(checkpoint: "GgufCheckpoint", card: Card | None) -> Checkpoint:
    """The catalog's advice on sampling only fills in what the model's own parameters leave open."""
    if card:
        own = checkpoint.modelfile.sampling
        sampling, thinking = (
            {name: value for name, value in advice.items() if name not in own}
            for advice in (card.sampling, card.thinking)
        )
        card = replace(card, sampling=sampling, thinking=thinking)
    return replace(checkpoint, card=card)
