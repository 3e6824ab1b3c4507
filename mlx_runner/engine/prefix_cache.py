"""The state of finished sequences, kept for later prompts that start the same way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_ENTRIES = 16


@dataclass(eq=False)
class Entry:
    tokens: NDArray[np.int64]
    # The lengths at which a sequence can take over. None for a model without carries: any length.
    resumable: Sequence[int] | None
    nbytes: int
    state: Any

    def shared_with(self, tokens: NDArray[np.int64]) -> int:
        length = min(len(self.tokens), len(tokens))
        differences = np.flatnonzero(self.tokens[:length] != tokens[:length])
        return int(differences[0]) if len(differences) else length

    def resumable_within(self, length: int) -> int:
        if self.resumable is None:
            return length
        return max((point for point in self.resumable if point <= length), default=0)


@dataclass(frozen=True)
class Hit:
    entry: Entry | None = None
    length: int = 0  # Tokens that need no computing.
    shared: int = 0  # Tokens that some earlier sequence had too.


class PrefixCache:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: list[Entry] = []  # The least recently used comes first.

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def find(self, tokens: Sequence[int]) -> Hit:
        wanted = np.array(tokens[:-1])  # The last token must run, to give logits.
        shared = {entry: entry.shared_with(wanted) for entry in reversed(self._entries)}
        usable = {entry: entry.resumable_within(length) for entry, length in shared.items()}
        best = max(usable, key=usable.__getitem__, default=None)
        if best is None or not usable[best]:
            return Hit(shared=max(shared.values(), default=0))
        self._entries.remove(best)
        self._entries.append(best)
        return Hit(best, usable[best], max(shared.values()))

    def add(self, new: Entry) -> None:
        self._entries = [old for old in self._entries if not _supersedes(new, old)]
        self._entries = [*self._entries, new][-MOST_ENTRIES:]
        # The latest entry may pass the budget: a long chat is where reuse matters most.
        self.shrink_to(max(self._budget, new.nbytes))

    def shrink_to(self, nbytes: int) -> None:
        while self._entries and self.nbytes > nbytes:
            del self._entries[0]


def _supersedes(new: Entry, old: Entry) -> bool:
    """Does `new` offer every point that `old` does?"""
    shared = old.shared_with(new.tokens)
    points = [len(old.tokens)] if old.resumable is None else old.resumable
    return all(point <= shared and new.resumable_within(point) == point for point in points)
