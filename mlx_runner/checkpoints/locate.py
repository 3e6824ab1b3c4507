"""From what the user typed to a checkpoint on disk."""

import difflib
import os
import re
from pathlib import Path

from mlx_runner.checkpoints import hub
from mlx_runner.checkpoints.catalog import cards, find_card
from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.errors import LoadError

HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w([\w.-]{0,94}\w)?", re.ASCII)


def locate(source: str | os.PathLike[str]) -> Checkpoint:
    """A folder, else a catalog name, else a Hub id. It is downloaded only if it is not here."""
    name = os.fspath(source)
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown ~user)
    if os.path.isdir(path):  # noqa: PTH112 (and on a name that is too long)
        return Checkpoint.open(Path(path))
    if os.path.isfile(path):  # noqa: PTH113
        raise LoadError(f"{name} is a file. Give the model's folder, which holds its config.json.")
    if not isinstance(source, str) or name.startswith(("/", ".", "~")):
        raise LoadError(f"There is no folder {name}.")
    card = find_card(name)
    repository = card.source if card else name
    if not HUB_ID.fullmatch(repository) or re.search(r"\.\.|--|[.-]/|\.git$", repository):
        raise LoadError(f"Unknown model {name!r}. {_suggestion(name)}")
    return Checkpoint.open(hub.downloaded(repository) or hub.download(repository), card)


def _suggestion(name: str) -> str:
    if near := difflib.get_close_matches(name.lower(), cards(), n=4):
        return f"Did you mean {' or '.join(near)}?"
    return f"Give a folder, a Hub id (owner/name), or one of: {', '.join(cards())}."
