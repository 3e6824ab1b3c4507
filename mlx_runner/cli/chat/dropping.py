"""A file that is dragged to a terminal arrives as its path, in quotes or with escapes."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

IMAGE_NAME = re.compile(r"\.(png|jpe?g|webp|hei[cf]|tiff?|gif|bmp)$", re.IGNORECASE)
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
