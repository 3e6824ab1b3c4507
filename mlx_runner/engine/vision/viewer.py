"""The part of a step that concerns images: run the tower for a moment, and lay its results in.

A chunk never crosses an image's edge. A sequence that has come to one sits out of the batch until
the tower is done with it, while the others go on. So an image is read only if it is reached, and
not if the prefix cache has covered it.
"""

import time
from collections.abc import Callable

from mlx_runner.engine.scheduler import Scheduler
from mlx_runner.engine.sequence import Sequence
from mlx_runner.engine.vision.look import Look
from mlx_runner.engine.vision.tower import LazyTower
from mlx_runner.errors import LoadError
from mlx_runner.images.picture import Picture
from mlx_runner.models.state import Inlay
from mlx_runner.protocol import Event, Looked, Preparing, Stepping
from mlx_runner.watchdog.pace import MARGIN

TURN_SECONDS = 0.05  # After this long, the tower lets the other sequences have a step.

Work = list[tuple[Sequence, int]]


class Viewer:
    def __init__(
        self,
        tower: LazyTower,
        scheduler: Scheduler[Sequence],
        send: Callable[[Event], None],
        refuse: Callable[[Sequence, str], None],
    ) -> None:
        self._tower = tower
        self._scheduler = scheduler
        self._send = send
        self._refuse = refuse

    def admit(self, sequence: Sequence) -> None:
        """Each sequence with an image still to read counts the tower as its own."""
        largest = max(picture.tokens for picture in sequence.prompt.pictures.values())
        sequence.image_bytes = sequence.most_image_bytes = self._tower.room.needed(largest)

    def prepare(self, planned: Work) -> tuple[Work, list[Inlay]]:
        """The work that can be done now, and the rows of it that images fill."""
        work: Work = []
        inlays: list[Inlay] = []
        held_up: dict[Sequence, Picture] = {}
        for sequence, count in planned:
            if album := sequence.album:
                sequence.state.lag = album.lag(sequence.computed)
                start, picture = next(iter(album.unread(sequence.computed).items()), (0, None))
                if picture is None:
                    sequence.image_bytes = 0
                elif start <= sequence.computed:
                    if sequence.look is None or sequence.look.embeddings is None:
                        held_up[sequence] = picture
                        continue
                    own = slice(sequence.computed - start, sequence.computed - start + count)
                    row, positions = sum(n for _, n in work), album.positions(start, own)
                    embeddings, axes = sequence.look.embeddings[own], sequence.look.axes
                    inlays.append(Inlay(slice(row, row + count), embeddings, positions[:, axes]))
                    if own.stop == picture.tokens:
                        sequence.look = None
            work.append((sequence, count))
        self._make_room()
        if oldest := next((s for s in self._scheduler.running if s in held_up), None):
            self._look(oldest, held_up[oldest])
        return work, inlays

    def _make_room(self) -> None:
        """A tower that nobody needs outlasts the prefix cache, but gives way to any sequence."""
        scheduler = self._scheduler
        if self._tower.loaded is None or any(s.image_bytes for s in scheduler.running):
            return
        spare = scheduler.memory.state - scheduler.reserved - self._tower.room.tower
        if spare < 0:
            self._tower.unload()
        else:
            scheduler.cache.shrink_to(spare)

    def _look(self, sequence: Sequence, picture: Picture) -> None:
        if sequence.look is None:
            try:
                tower = self._tower.load(heartbeat=lambda: self._send(Preparing()))
            except LoadError as error:
                return self._refuse(sequence, f"Cannot load the vision tower. {error}")
            sequence.look = Look(tower, self._tower.strips(picture, self._scheduler.memory))
        look, until = sequence.look, time.monotonic() + TURN_SECONDS
        self._send(Stepping(MARGIN * look.slowest) if look.is_timed else Preparing())
        look.advance()
        while look.embeddings is None and (look.done == look.total or time.monotonic() < until):
            look.advance()
        return self._send(Looked(sequence.id, look.done, look.total))
