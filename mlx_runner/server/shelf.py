"""The models that a request may name. A name is only ever looked up in a list of known ones."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from anyio import to_thread

from mlx_runner.checkpoints.installed import installed
from mlx_runner.checkpoints.locate import locate
from mlx_runner.server.wire import Failure


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    modified: datetime
    is_path: bool = False  # Was it given as one, on the command line?

    @property
    def source(self) -> str | Path:
        """What `load` gets. A name brings its recommended settings, unless a file here hides it."""
        is_hidden = os.path.lexists(self.name)
        return self.path if self.is_path or is_hidden or not self.path.exists() else self.name


class Shelf:
    def __init__(self, sources: Sequence[str]) -> None:
        """`sources` come from the command line, and may be paths or downloads."""
        self._given = {source: _given(source) for source in sources}
        paths = [entry for entry in self._given.values() if entry.is_path]
        names = Counter(entry.path.name for entry in paths)
        short = {entry.path.name: entry for entry in paths if names[entry.path.name] == 1}
        self._known = {_key(name): entry for name, entry in (short | self._given).items()}

    async def entries(self) -> list[Entry]:
        found = [Entry(m.name, m.path, m.modified) for m in await to_thread.run_sync(installed)]
        return [*self._given.values(), *(e for e in found if _key(e.name) not in self._known)]

    async def find(self, name: str, loaded: Sequence[Entry] = ()) -> Entry:
        """Looking among the `loaded` first saves reading the disk."""
        if not name:
            raise Failure(400, "model is required.")
        entry = self._given.get(name) or self._known.get(_key(name)) or _among(loaded, name)
        if entry := entry or _among(await self.entries(), name):
            return entry
        raise Failure(
            404,
            f"model {name!r} not found. Install it with `mlx-runner pull`, or give it to "
            "`mlx-runner serve`.",
            "model_not_found",
        )


def _given(source: str) -> Entry:
    path = locate(source).path
    modified = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    return Entry(source, path, modified, os.path.lexists(os.path.expanduser(source)))  # noqa: PTH111


def _among(entries: Sequence[Entry], name: str) -> Entry | None:
    return next((entry for entry in entries if _key(entry.name) == _key(name)), None)


def _key(name: str) -> str:
    """As in Ollama, case does not count, and a name without a tag means the latest."""
    return name.lower().removesuffix(":latest")
