"""Where a sequence's images lie among its tokens, and what that does to their positions.

All tokens of an image share one time, and count their rows and columns from there. Text goes on
after the image's longer side, so its positions lag behind its place in the sequence.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from mlx_runner.images.picture import Picture


class Album:
    def __init__(self, pictures: Mapping[int, Picture]) -> None:
        self._pictures = pictures
        self.ends = [start + picture.tokens for start, picture in pictures.items()]
        self.edges = {*pictures, *self.ends}
        self._keys = {start: _keys(picture) for start, picture in pictures.items()}

    def keyed(self, tokens: list[int]) -> list[int]:
        """The tokens as the prefix cache compares them: an image's stand for its content."""
        keys = list(tokens)
        for start, own in self._keys.items():
            keys[start : start + len(own)] = own
        return keys

    def unread(self, computed: int) -> dict[int, Picture]:
        return {
            n: picture for n, picture in self._pictures.items() if n + picture.tokens > computed
        }

    def lag(self, computed: int) -> int:
        passed = (p for start, p in self._pictures.items() if start + p.tokens <= computed)
        return sum(picture.tokens - max(picture.rows, picture.columns) for picture in passed)

    def positions(self, start: int, tokens: slice) -> NDArray[np.int64]:
        """[tokens, time row column], for some of the image that begins at `start`."""
        row, column = np.divmod(np.r_[tokens], self._pictures[start].columns)
        return np.stack([0 * row, row, column], axis=1, dtype=np.int64) + (start - self.lag(start))


def _keys(picture: Picture) -> list[int]:
    """Parts of the digest, over and over. They are negative, so no text has them."""
    parts = np.frombuffer(picture.digest, np.int64) | np.int64(-(1 << 63))
    return list(np.resize(parts, picture.tokens).tolist())
