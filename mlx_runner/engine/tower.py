"""A model's vision tower, which takes no memory until an image needs it."""

from collections.abc import Callable
from contextlib import suppress

from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.checkpoints.mapping import release
from mlx_runner.checkpoints.reading import tower_tensors
from mlx_runner.checkpoints.towers import canonical_tower
from mlx_runner.engine.loading import resident_bytes
from mlx_runner.engine.memory import HISTORY_BLOCK, LIVE_ACTIVATIONS, MemoryPlan
from mlx_runner.errors import LoadError
from mlx_runner.images.patches import Patches, cut
from mlx_runner.images.picture import Picture
from mlx_runner.images.processor import Processor
from mlx_runner.images.room import SCORE_BYTES, ImageRoom
from mlx_runner.models import TOWERS
from mlx_runner.models.state import Layout
from mlx_runner.models.vision import Tower
from mlx_runner.models.weights import Weights

LIVE_PER_PATCH = 4  # Its state, query, key and value.


class LazyTower:
    def __init__(
        self, checkpoint: Checkpoint, layout: Layout, memory: MemoryPlan, device: str
    ) -> None:
        self.loaded: Tower | None = None
        self.room = ImageRoom(spare=memory.state)
        self._config, self._kernels = checkpoint.config, layout.kernels
        self._tensors = tower_tensors(checkpoint)  # Mapped now, as the file may be gone by then.
        if self._tensors:
            with suppress(LoadError):  # It is said to whoever sends an image.
                self._processor = Processor.read(checkpoint)
                self.room = self._measure(layout, memory, device)

    def load(self, heartbeat: Callable[[], None]) -> Tower:
        if self.loaded is None:
            try:
                tensors = canonical_tower(self._tensors)
            except (ValueError, IndexError) as error:
                raise LoadError(f"A convolution has the wrong shape ({error}).") from None
            weights = Weights(tensors, Layout(self._kernels), on_take=lambda name: heartbeat())
            self.loaded = TOWERS[self._config.family](self._config, weights)
        return self.loaded

    def unload(self) -> None:
        self.loaded = None
        for tensor in self._tensors.values():
            for array in tensor.arrays:
                release(array)

    def strips(self, picture: Picture, most_patches: int) -> list[Patches]:
        scores = self.room.scores_per_image_token * picture.tokens
        if scores > SCORE_BYTES:
            most_patches = most_patches * SCORE_BYTES // scores
        return cut(picture, self._processor, most_patches)

    def _measure(self, layout: Layout, memory: MemoryPlan, device: str) -> ImageRoom:
        vision, itemsize = self._config.section("vision_config"), self._kernels.itemsize
        width, heads = vision.size("hidden_size"), vision.size("num_heads")
        patches, pixels = self._processor.merge_size**2, 3 * self._processor.patch_size**2
        widest = max(vision.size("intermediate_size"), width, pixels)
        rotation = 4 * (width // heads)
        embedding = 2 * itemsize * self._config.size("hidden_size")  # In strips, and then joined.
        has_scores = self._kernels.keeps_scores(width // heads)
        return ImageRoom(
            tower=resident_bytes(self._tensors, device),
            per_strip=memory.chunk * LIVE_ACTIVATIONS * 4 * widest + layout.carry_bytes,
            per_image_token=patches * (LIVE_PER_PATCH * itemsize * width + rotation + pixels)
            + embedding,
            scores_per_image_token=has_scores * patches * memory.chunk * heads * 2 * 4,
            spare=memory.state - memory.per_sequence - HISTORY_BLOCK * memory.per_token,
            per_token=memory.per_token,
        )
