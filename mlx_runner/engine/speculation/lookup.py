"""Drafts that cost nothing: find where the last few tokens came before, and copy what followed."""

from array import array
from itertools import cycle, islice

import numpy as np

from mlx_runner.engine.speculation.chance import Chance

LONGEST_DRAFT = 8
LONGEST_MATCH = 16


class Lookup:
    """It belongs to one sequence. Every guess is scored, whether or not it was used."""

    def __init__(self) -> None:
        self.guess: list[int] = []
        self._tokens = array("i")
        self._matched = 0
        # A longer match is likelier to go on. There is one chance for each power of two.
        lengths = [1 << power for power in range(LONGEST_MATCH.bit_length())]
        self._chances = [Chance(prior=length / (length + 4)) for length in lengths]

    @property
    def chances(self) -> list[float]:
        """Of each token of the guess, if those before it are right."""
        return [self._chance(ahead).value for ahead in range(len(self.guess))]

    def update(self, tokens: list[int]) -> None:
        """`tokens` may only have grown since the last time."""
        if not (new := tokens[len(self._tokens) :]):
            return
        for ahead, (guessed, token) in enumerate(zip(self.guess, new, strict=False)):
            self._chance(ahead).record(guessed == token)
            if guessed != token:
                break
        self._tokens.extend(new)
        self._matched, end = self._longest_match()
        following = self._tokens[end + 1 : end + 1 + LONGEST_DRAFT]
        # If the match is that close, the text has a short period.
        self.guess = list(islice(cycle(following), LONGEST_DRAFT))

    def _longest_match(self) -> tuple[int, int]:
        """The length of the longest earlier copy of the text's end, and the copy's last index."""
        tokens = np.frombuffer(self._tokens, np.intc)
        length, ends = 0, np.array([len(tokens) - 1])
        longer = np.flatnonzero(tokens[:-1] == tokens[-1])
        while len(longer) and length < LONGEST_MATCH:
            length, ends = length + 1, longer
            longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        return length, int(ends[-1])

    def _chance(self, ahead: int) -> Chance:
        return self._chances[min(self._matched + ahead, LONGEST_MATCH).bit_length() - 1]
