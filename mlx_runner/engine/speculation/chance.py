"""How likely a guess is to be right, going by the latest ones."""

from dataclasses import dataclass

PRIOR_WEIGHT = 2  # The prior counts as much as this many guesses.
KEPT_PER_GUESS = 0.97


@dataclass
class Chance:
    prior: float
    _right: float = 0
    _tried: float = 0

    @property
    def value(self) -> float:
        return (self._right + PRIOR_WEIGHT * self.prior) / (self._tried + PRIOR_WEIGHT)

    def record(self, was_right: bool) -> None:
        self.fade(KEPT_PER_GUESS)
        self._right += was_right
        self._tried += 1

    def fade(self, kept: float) -> None:
        self._right *= kept
        self._tried *= kept
