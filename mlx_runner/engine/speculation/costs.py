"""What a step costs with drafts in it, and so how many are worth checking.

Where reading the weights is the limit, a draft is nearly free. Where arithmetic is, it costs almost
a step. That differs by chip, model and batch, so it is measured.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

HOPED_COST = 0.15  # Of checking a token, in plain steps. It is low, so that drafts get a try.
LEAST_GAIN = 1.05
SAMPLES = 3  # The least of so many counts, since disturbances only ever add time.
STEPS_BETWEEN_PLAIN = 64
LIFETIMES = (32, 128, 512)  # In steps, of a cost that was measured once, twice, or more often.


class Offer(NamedTuple):
    """One more token for some sequence's draft."""

    chance: float  # That it is accepted, along with all before it.
    seconds: float  # To come up with it.
    owner: int


@dataclass
class Measured:
    step: int = 0
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=SAMPLES))


class StepCosts:
    """For steps that decode a certain number of sequences."""

    def __init__(self, sequences: int) -> None:
        self._sequences = sequences
        self._step = 0
        self._plain = Measured()  # In seconds.
        self._drafted: dict[int, Measured] = {}  # In plain steps, by the number of draft tokens.

    def record(self, drafted: int, seconds: float) -> None:
        self._step += 1
        if drafted and not self._plain.samples:
            return
        if drafted and drafted not in self._drafted:  # The first of a size is traced or compiled.
            self._drafted[drafted] = Measured()
            return
        measured = self._drafted[drafted] if drafted else self._plain
        measured.samples.append(seconds / min(self._plain.samples) if drafted else seconds)
        measured.step = self._step

    def forget_plain(self) -> None:
        """Other sequences have other lengths. The ratios to a plain step still hold."""
        self._plain = Measured()

    def choose(self, offers: Iterable[Offer], most: int) -> list[Offer]:
        """Those that give the most tokens a second. None, if a plain step is due to be timed."""
        if not self._plain.samples or self._step - self._plain.step >= STEPS_BETWEEN_PLAIN:
            return []
        known = self._known()
        next_try = 2 * (max(known) + self._sequences)  # One may be costly, so feel the way.
        ranked = sorted(offers, key=lambda offer: -offer.chance)[: min(most, next_try)]
        if not ranked:
            return []
        tokens = 1 + np.cumsum([offer.chance for offer in ranked]) / self._sequences
        drafting = np.cumsum([offer.seconds for offer in ranked]) / min(self._plain.samples)
        gains = tokens / (self._checking(known, len(ranked)) + drafting)
        return ranked[: gains.argmax() + 1] if gains.max() >= LEAST_GAIN else []

    def _known(self) -> dict[int, float]:
        """Costs lapse, so that one which was measured at a bad moment gets another try."""
        return {0: 1.0} | {
            count: max(1, min(measured.samples))
            for count, measured in sorted(self._drafted.items())
            if measured.samples
            and self._step - measured.step < LIFETIMES[len(measured.samples) - 1]
        }

    def _checking(self, known: dict[int, float], most: int) -> list[float]:
        """The cost of a step with 1 to `most` draft tokens, along lines through the known ones."""
        last = max(known)
        slope = (known[last] - 1) / last if last else HOPED_COST / self._sequences
        line = known | {last + most: known[last] + most * slope}
        return list(np.interp(range(1, most + 1), list(line), list(line.values())))
