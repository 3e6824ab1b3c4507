"""A file that is dragged to a terminal arrives as its path, in quotes or with escapes."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from mlx_runner.images.sources import IMAGE_NAME

# Dropped alone, these are meant as images too, and so get an explanation.
UNREADABLE_NAME = re.compile(r"\.(pdf|avif|jxl|svg)$", re.IGNORECASE)
# Only ASCII spaces end it: macOS puts a narrow one in the name of every screenshot.
FULL_PATH = re.compile(
    r"""(?<!\S)(?:
        '~?/(?:[^'\n]|'\\''){1,1024}'
        | "~?/[^"\n]{1,1024}"
        | (?:~|file://)?/(?:\\.|[^\s\\]){1,1024}(?<![.,:;?!])
    )""",
    re.ASCII | re.VERBOSE,
)


def split(entry: str) -> list[str | Path]:
    """The image files that an entry names by their full paths, and the words around them."""
    whole = unquoted(entry.strip())
    is_picture = IMAGE_NAME.search(whole) or UNREADABLE_NAME.search(whole)
    if is_picture and whole.startswith("/") and os.path.isfile(whole):  # noqa: PTH113
        return [Path(whole)]
    pieces: list[str | Path] = []
    end = 0
    for match in FULL_PATH.finditer(entry):
        name = unquoted(match[0])
        if IMAGE_NAME.search(name) and os.path.isfile(name):  # noqa: PTH113 (Path's may raise)
            pieces += [entry[end : match.start()].strip(), Path(name)]
            end = match.end()
    return [piece for piece in (*pieces, entry[end:].strip()) if piece]


def unquoted(name: str) -> str:
    if len(name) > 1 and name[0] == name[-1] and name[0] in "'\"":
        name = name[1:-1].replace("'\\''", "'")
    elif name.startswith("file:///"):
        name = unquote(name.removeprefix("file://"))
    else:
        name = re.sub(r"\\(\W)", r"\1", name)
    return os.path.expanduser(name)  # noqa: PTH111 (Path's raises on an unknown user)
