"""One model's images: measured from their headers, and decoded only once they are known to fit."""

import hashlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.checkpoints.reading import tower_tensors
from mlx_runner.errors import LoadError
from mlx_runner.images.picture import Picture, Size
from mlx_runner.images.processor import PUBLISHED, Processor
from mlx_runner.images.sources import content_of

MOST_KEPT_BYTES = 128 << 20


@dataclass(frozen=True)
class Attachment:
    """An image of which only the header has been read."""

    name: str
    part: Mapping[str, Any]
    size: Size
    tokens: int


class ImageReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        """A `LoadError` says why the checkpoint cannot read images."""
        config = checkpoint.config
        if config.family not in PUBLISHED:
            raise LoadError("This model reads only text.")
        if not config.get("vision_config") or not tower_tensors(checkpoint):
            raise LoadError("This copy of the model has no vision tower, so it reads only text.")
        self.processor = Processor.read(checkpoint)
        self.token = config.size("image_token_id", at_most=config.size("vocab_size") - 1)
        # A conversation brings its images again with every turn. The latest comes last.
        self._kept: dict[bytes, Picture] = {}
        self._lock = threading.Lock()  # One is decoded at a time, which bounds the memory.

    def measure(self, part: Mapping[str, Any], name: str) -> Attachment:
        from mlx_runner.images import decoding

        size = Size(*decoding.opened(content_of(part, name), name).size)
        return Attachment(name, part, size, self.processor.tokens(size))

    def read(self, attachment: Attachment) -> Picture:
        content = content_of(attachment.part, attachment.name)
        with self._lock:
            if not isinstance(content, bytes):
                return self._decode(content, attachment.name)
            key = hashlib.sha256(content).digest()
            picture = self._kept.pop(key, None) or self._decode(content, attachment.name)
            self._kept[key] = picture
            while sum(len(kept.pixels) for kept in self._kept.values()) > MOST_KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
            return picture

    def _decode(self, content: Any, name: str) -> Picture:
        from mlx_runner.images import decoding

        image = decoding.as_seen(decoding.opened(content, name), name)
        original, side = Size(*image.size), self.processor.token_side
        rows, columns = self.processor.grid(original)
        pixels = decoding.resized(image, Size(columns * side, rows * side))
        digest = hashlib.sha256(f"{rows} {columns} ".encode() + pixels).digest()
        return Picture(original, rows, columns, pixels, digest)


def can_see(checkpoint: Checkpoint) -> bool:
    try:
        ImageReader(checkpoint)
    except LoadError:
        return False
    return True
