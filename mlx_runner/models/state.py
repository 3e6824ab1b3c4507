"""What a model remembers of one sequence, and how a step brings several sequences together.

*History* grows by a row per token and can be cut at any length: keys and values, or a latent.
A *carry* has a fixed size and is valid at one position only: a convolution's tail, or a recurrent
memory. Carries are replaced, never written to, so to snapshot them is just to keep them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_runner.kernels import Array, Kernels


@dataclass
class Layout:
    """The state and scratch that layers declare, which makes memory a matter of arithmetic."""

    kernels: Kernels
    histories: list[tuple[int, int]] = field(default_factory=list)
    carries: list[tuple[tuple[int, ...], Any]] = field(default_factory=list)
    bytes_per_token: int = 0
    carry_bytes: int = 0
    widest_activation: int = 0
    heads_with_scores: int = 0
    drafter: "Layout | None" = None

    @cached_property
    def first_carries(self) -> tuple[Array, ...]:
        """All sequences start from the same zeros, so one that waits its turn holds no memory."""
        return tuple(self.kernels.xp.zeros(shape, dtype) for shape, dtype in self.carries)

    def add_history(self, heads: int, size: int) -> int:
        self.histories.append((heads, size))
        self.bytes_per_token += heads * size * self.kernels.itemsize
        return len(self.histories) - 1

    def add_carry(self, *shape: int, float32: bool = False) -> int:
        self.carries.append((shape, self.kernels.xp.float32 if float32 else self.kernels.dtype))
        self.carry_bytes += math.prod(shape) * (4 if float32 else self.kernels.itemsize)
        return len(self.carries) - 1

    def add_drafter(self, drafter: "Layout") -> None:
        """Every state gets one of the drafter's to go with it, and pays for that too."""
        self.drafter = drafter
        self.bytes_per_token += drafter.bytes_per_token
        self.carry_bytes += drafter.carry_bytes
        self.heads_with_scores = max(self.heads_with_scores, drafter.heads_with_scores)
        self.add_activation(drafter.widest_activation)

    def add_activation(self, width: int) -> None:
        self.widest_activation = max(self.widest_activation, width)

    def add_attention(self, heads: int, size: int) -> None:
        self.add_activation(heads * size)
        if self.kernels.keeps_scores(size):
            self.heads_with_scores = max(self.heads_with_scores, heads)


@dataclass(frozen=True)
class Snapshot:
    length: int
    carries: tuple[Array, ...]
    drafter: "Snapshot | None" = None


class State:
    """It belongs to one sequence. Nothing in it is ever merged with another's, or padded."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.length = 0
        self.lag = 0  # Of its positions behind its length. Images take fewer than their tokens.
        self.capacity = 0
        self.histories: list[Array] = [None] * len(layout.histories)
        self.carries = list(layout.first_carries)
        self.drafter = State(layout.drafter) if layout.drafter else None
        self._before_draft: Snapshot | None = None
        self._recurrences: list[tuple[Callable[..., Array], tuple[Array, ...]]] = []

    def snapshot(self) -> Snapshot:
        drafter = self.drafter.snapshot() if self.drafter else None
        return Snapshot(self.length, tuple(self.carries), drafter)

    def restore(self, snapshot: Snapshot) -> None:
        self.length, self.carries = snapshot.length, list(snapshot.carries)

    def fork(self, snapshot: Snapshot) -> "State":
        """A new state at an earlier point. It has no capacity, so it copies before it writes."""
        fork = State(self.layout)
        fork.restore(snapshot)
        fork.histories = list(self.histories)
        if self.drafter and not self.drafter.carries:  # A head's last row has seen the next token.
            length = min(self.drafter.length, snapshot.length - 1)
            fork.drafter = self.drafter.fork(Snapshot(length, ()))
        elif self.drafter and snapshot.drafter and snapshot.drafter.length <= snapshot.length:
            fork.drafter = self.drafter.fork(snapshot.drafter)
        return fork

    def expect_draft(self) -> None:
        """The next step has tokens in it that `end_draft` may take back."""
        self._before_draft = self.snapshot()

    def note_recurrence(self, advance: Callable[..., Array], *rows: Array) -> None:
        """A layer is moving its carries on by `advance(state, *rows)`."""
        if self._before_draft:
            self._recurrences.append((advance, rows))

    def end_draft(self, length: int) -> None:
        """Go back to `length`. History is just cut; the recurrences alone are run again."""
        before, recurrences = self._before_draft, self._recurrences
        self._before_draft, self._recurrences = None, []
        if before and length < self.length:
            self.restore(before)
            for advance, rows in recurrences if length > before.length else ():
                advance(self, *(array[: length - before.length] for array in rows))
            self.length = length

    def reserve(self, capacity: int) -> None:
        if capacity > self.capacity:
            grow = self.layout.kernels.history
            for slot, (heads, size) in enumerate(self.layout.histories):
                self.histories[slot] = grow(
                    heads, capacity, size, self.histories[slot], self.length
                )
            self.capacity = capacity


@dataclass(frozen=True)
class Inlay:
    """Rows of a step that an image fills."""

    rows: slice
    embeddings: Array
    positions: NDArray[np.int64]  # [rows, rotary pairs]


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, packed. It lives for one forward pass."""

    kernels: Kernels
    spans: list[tuple[State, slice]]
    rotation: Any

    def per_sequence(self, mix: Callable[..., Array], *packed: Array) -> Array:
        """Call `mix(state, *rows)` on each sequence's own state and rows; pack the results."""
        if len(self.spans) == 1:
            return mix(self.spans[0][0], *packed)
        cuts = [rows.start for _, rows in self.spans[1:]]
        parts = [self.kernels.split(array, cuts, axis=0) for array in packed]
        results = [mix(state, *rows) for (state, _), *rows in zip(self.spans, *parts, strict=True)]
        return self.kernels.xp.concatenate(results)
