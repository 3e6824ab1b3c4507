"""A model's vision tower, which takes no memory until an image needs it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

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
from mlx_runner.images.room import ImageRoom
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
                self.room = self._measure(memory, device)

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

    def strips(self, picture: Picture, memory: MemoryPlan) -> list[Patches]:
        """The tower takes turns with the decoder, so a strip has the scratch of a step."""
        vision, processor = self._config.section("vision_config"), self._processor
        width, heads = vision.size("hidden_size"), vision.size("num_heads")
        widest = max(2 * vision.size("intermediate_size"), 3 * width, 3 * processor.patch_size**2)
        plan = replace(
            memory,
            scratch_per_token=LIVE_ACTIVATIONS * 4 * widest,
            scratch_per_score=2 * 4 * heads * self._kernels.keeps_scores(width // heads),
        )
        patches = picture.tokens * processor.merge_size**2
        return cut(picture, processor, plan.tokens_per_step(patches))

    def _measure(self, memory: MemoryPlan, device: str) -> ImageRoom:
        vision, itemsize = self._config.section("vision_config"), self._kernels.itemsize
        width, heads = vision.size("hidden_size"), vision.size("num_heads")
        rotation, pixels = 4 * (width // heads), 3 * self._processor.patch_size**2
        per_patch = LIVE_PER_PATCH * itemsize * width + rotation + pixels
        embedding = 2 * itemsize * self._config.size("hidden_size")  # In strips, and then joined.
        return ImageRoom(
            tower=resident_bytes(self._tensors, device),
            per_image_token=per_patch * self._processor.merge_size**2 + embedding,
            spare=memory.state - memory.per_sequence - HISTORY_BLOCK * memory.per_token,
            per_token=memory.per_token,
        )
