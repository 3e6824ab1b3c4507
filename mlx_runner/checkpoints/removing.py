"""Deleting a download from the Hugging Face cache, which is the only place that we delete from."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from mlx_runner.checkpoints import hub_cache, ollama
from mlx_runner.checkpoints.catalog import find_card
from mlx_runner.checkpoints.gguf.parts import part_names
from mlx_runner.checkpoints.hub_cache import HubName
from mlx_runner.errors import LoadError


@dataclass(frozen=True)
class Removal:
    name: HubName
    files: list[Path]  # The links in the snapshots, and the blobs that no other link needs.

    @classmethod
    def plan(cls, name: str) -> "Removal":
        card = find_card(name)
        found = HubName.parse(card.source if card else name)
        # With a path, `load` would not mean the download either.
        is_path = os.path.exists(name)  # noqa: PTH110 (pathlib raises on a name that is too long)
        if found and not is_path and (files := _files(found)):
            return cls(found, files)
        if not is_path and (manifest := ollama.find(name)):
            raise LoadError(f"{name} is Ollama's. Remove it with `ollama rm {manifest.name}`.")
        raise LoadError(f"{name} is not a download in the Hugging Face cache. Nothing was removed.")

    @property
    def size(self) -> int:
        return sum({f.resolve(): f.stat().st_size for f in self.files if f.exists()}.values())

    def carry_out(self) -> None:
        try:
            if self.name.tag:
                for file in self.files:
                    file.unlink(missing_ok=True)
                return
            # The library knows of the blobs that several repositories share.
            cache = huggingface_hub.scan_cache_dir(self.name.folder.parent)
            own = [repo for repo in cache.repos if repo.repo_path.name == self.name.folder.name]
            commits = {revision.commit_hash for repo in own for revision in repo.revisions}
            others = {r.commit_hash for repo in cache.repos - set(own) for r in repo.revisions}
            if commits and not commits & others:  # A copy of a repository has the same commits.
                cache.delete_revisions(*commits).execute()
            if self.name.folder.exists():
                shutil.rmtree(self.name.folder)
        except OSError as error:
            raise LoadError(f"Cannot remove {self.name}: {error}.") from None


def _files(name: HubName) -> list[Path]:
    if not name.tag:
        return [path for path in name.folder.rglob("*") if not path.is_dir()]
    first = hub_cache.gguf_with_tag(hub_cache.whole_ggufs(name), name.tag)
    snapshots = list(name.folder.glob("snapshots/*"))
    links = {s / part for s in snapshots for part in (part_names(first) if first else [])}
    needed = {p.resolve() for s in snapshots for p in s.rglob("*") if p not in links}
    unneeded = {link.resolve() for link in links} - needed
    blobs = [blob for blob in name.folder.glob("blobs/*") if blob.resolve() in unneeded]
    return [link for link in links if link.exists()] + blobs
