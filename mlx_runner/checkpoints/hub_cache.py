"""What the Hugging Face cache holds, and the names of it. Nothing here uses the network."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import constants

from mlx_runner.checkpoints.folder import tokenizer_file, weight_files
from mlx_runner.errors import LoadError

HUB_NAME = re.compile(
    r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]{0,95}/\w(?:[\w.-]{0,94}\w)?)(?::(\w[\w./+-]{0,250}))?",
    re.ASCII,
)
QUANTISATION = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|MXFP4\w*))$", re.I)
USUAL_TAG = "Q4_K_M"


@dataclass(frozen=True)
class HubName:
    repository: str
    tag: str = ""  # It picks one GGUF of the repository.

    @classmethod
    def parse(cls, name: str) -> "HubName | None":
        match = HUB_NAME.fullmatch(name)
        if not match or re.search(r"\.\.|--|[.-]/|\.git$", match[1]):
            return None
        return cls(match[1], "" if match[2] in (None, "latest") else match[2])

    def __str__(self) -> str:
        return f"{self.repository}:{self.tag}" if self.tag else self.repository

    @property
    def folder(self) -> Path:
        return Path(constants.HF_HUB_CACHE) / f"models--{self.repository.replace('/', '--')}"


def gguf_tags(files: Iterable[str]) -> dict[str, str]:
    """Each model's first file, by its quantisation, or by its own name where that is not unique."""
    from mlx_runner.checkpoints.gguf.parts import part_names

    tags = {
        file: _quantisation(file)
        for file in sorted(files)
        if file.endswith(".gguf")
        and file == part_names(file)[0]
        and not re.search("mmproj|imatrix", PurePosixPath(file).name, re.I)
    }
    taken = list(tags.values())
    return {tag if tag and taken.count(tag) == 1 else file: file for file, tag in tags.items()}


def gguf_with_tag(files: Iterable[str], tag: str) -> str | None:
    tags = gguf_tags(files)
    by_name = {file.upper(): file for file in tags.values()}
    return (by_name | {name.upper(): file for name, file in tags.items()}).get(tag.upper())


def usual_gguf(files: Iterable[str]) -> str | None:
    tags = gguf_tags(files)
    return next(iter(tags.values())) if len(tags) == 1 else tags.get(USUAL_TAG)


def downloaded(name: HubName) -> Path | None:
    """The model's folder or first GGUF file, if all of it is here."""
    if not name.tag and (folder := whole_folder(name)):
        return folder
    ggufs = whole_ggufs(name)
    file = gguf_with_tag(ggufs, name.tag) if name.tag else usual_gguf(ggufs)
    return ggufs[file] if file else None


def repositories() -> Iterator[HubName]:
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*")):
        if name := HubName.parse(folder.name.removeprefix("models--").replace("--", "/")):
            yield name


def whole_folder(name: HubName) -> Path | None:
    for folder in _snapshots(name):
        with suppress(LoadError):  # A damaged index is mended by downloading it again.
            needed = [folder / "config.json", *weight_files(folder)]
            if tokenizer_file(folder) and all(path.exists() for path in needed):
                return folder
    return None


def whole_ggufs(name: HubName) -> dict[str, Path]:
    """Files of one repository may have come at different times, and so lie in several snapshots."""
    from mlx_runner.checkpoints.gguf.parts import part_names

    return {
        path.relative_to(folder).as_posix(): path
        for folder in reversed(_snapshots(name))
        for path in folder.rglob("*.gguf")
        if all(path.with_name(part).exists() for part in part_names(path.name))
    }


def _snapshots(name: HubName) -> list[Path]:
    """That of the main branch, then the others from the newest on."""
    main = ""
    with suppress(OSError, ValueError):
        main = (name.folder / "refs" / "main").read_text().strip()
    folders = [folder for folder in name.folder.glob("snapshots/*") if folder.is_dir()]
    return sorted(folders, key=lambda folder: (folder.name != main, -folder.stat().st_mtime))


def _quantisation(file: str) -> str:
    from mlx_runner.checkpoints.gguf.parts import PART_NAME

    part = PART_NAME.fullmatch(file)
    found = QUANTISATION.search(part[1] if part else file.removesuffix(".gguf"))
    return found[1].upper() if found else ""
