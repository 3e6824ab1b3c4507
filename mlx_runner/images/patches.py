"""A picture cut into the patches that a tower reads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlx_runner.images.picture import Picture
from mlx_runner.images.processor import Processor


@dataclass(frozen=True)
class Patches:
    """Some consecutive ones. They come token by token, and row by row within each token."""

    processor: Processor
    grid: tuple[int, int]  # The whole picture's rows and columns of patches.
    start: int
    places: NDArray[np.int64]  # [patches, row and column]
    picture: NDArray[np.uint8]  # [rows, pixels, columns, pixels, colours]

    def __len__(self) -> int:
        return len(self.places)

    def colours(self) -> NDArray[np.float32]:
        """[patches, pixel rows * pixel columns * colours], in the model's units."""
        rows, columns = self.places.T
        levels = self.picture[rows, :, columns] / 255
        scaled = (levels - self.processor.mean) / self.processor.deviation
        return np.asarray(scaled.reshape(len(self), -1), np.float32)


def cut(picture: Picture, processor: Processor, most_patches: int) -> list[Patches]:
    """Strips of whole tokens."""
    side, merge = processor.patch_size, processor.merge_size
    grid = rows, columns = picture.rows * merge, picture.columns * merge
    pixels = np.frombuffer(picture.pixels, np.uint8).reshape(rows, side, columns, side, 3)
    row, column, down, across = np.indices((picture.rows, picture.columns, merge, merge))
    places = np.stack([row * merge + down, column * merge + across], axis=-1).reshape(-1, 2)
    step = max(1, most_patches // merge**2) * merge**2
    starts = range(0, len(places), step)
    return [Patches(processor, grid, n, places[n : n + step], pixels) for n in starts]
