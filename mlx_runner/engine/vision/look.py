"""One image on its way through the vision tower."""

import time

from mlx_runner.images.patches import Patches
from mlx_runner.kernels import Array
from mlx_runner.models.vision import Tower


class Look:
    def __init__(self, tower: Tower, strips: list[Patches]) -> None:
        self.embeddings: Array = None
        self.axes = tower.axes
        self.done, self.total = 0, tower.passes * len(strips)
        self.slowest = 0.0
        self._first_attention = 2 * len(strips)
        self._kernels, self._work = tower.kernels, tower(strips)

    @property
    def is_timed(self) -> bool:
        """Has it done the slowest kind of work yet?"""
        return self.done > self._first_attention

    def advance(self) -> None:
        started = time.monotonic()
        try:
            self._kernels.wait(next(self._work))
            self.done += 1
        except StopIteration as end:
            self.embeddings = end.value
            self._kernels.wait(self.embeddings)
        self.slowest = max(self.slowest, time.monotonic() - started)
