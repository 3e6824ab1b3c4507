"""A model that is split over several files. The first has the metadata; each has some tensors."""

import re
from collections.abc import Sequence
from pathlib import Path

from mlx_runner.checkpoints.gguf.header import Header, Placed, read_header
from mlx_runner.errors import LoadError

PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
MOST_PARTS = 1000


def part_names(name: str) -> list[str]:
    """The names of all the parts, from that of any one."""
    match = PART_NAME.fullmatch(name)
    if not match or not 0 < int(match[2]) <= int(match[3]) <= MOST_PARTS:
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[3]}.gguf" for part in range(1, int(match[3]) + 1)]


def part_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]


def read_parts(paths: Sequence[Path]) -> Header:
    """The header that the model would have as one file."""
    for number, path in enumerate(paths, 1):
        if len(paths) > 1 and not path.exists():
            raise LoadError(f"Part {number} of {len(paths)} of the model is missing: {path}.")
    first: Header | None = None
    tensors: dict[str, Placed] = {}
    for index, path in enumerate(paths):
        part = read_header(path)
        first = first or part
        place, count = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if (place, count) != (index, len(paths)):
            found = place + 1 if type(place) is int else "?"
            raise LoadError(
                f"{path} is part {found} of {count!s:.20} of a split model, but was found as "
                f"part {index + 1} of {len(paths)}. Keep all parts in one folder, with names "
                "like NAME-00001-of-00002.gguf."
            )
        if twice := tensors.keys() & part.tensors.keys():
            raise LoadError(f"{path} holds {min(twice)}, and so does an earlier part.")
        tensors |= part.tensors
    assert first
    if first.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise LoadError(f"The parts of {paths[0]} do not belong together: tensors are missing.")
    return Header(first.metadata, tensors)
