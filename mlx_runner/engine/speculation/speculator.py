"""Which sequences get a draft in the next step, from which source, and how long a one."""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate
from operator import mul

from mlx_runner.engine.memory import MemoryPlan
from mlx_runner.engine.sequence import Sequence
from mlx_runner.engine.speculation.chance import Chance
from mlx_runner.engine.speculation.costs import SAMPLES, Offer, StepCosts
from mlx_runner.engine.speculation.drafters import Drafter
from mlx_runner.engine.speculation.lookup import LONGEST_DRAFT
from mlx_runner.protocol import Drafted, Event, Stepping
from mlx_runner.watchdog.pace import Pace

MOST_DRAFTED = 24  # Tokens in one step, over all sequences.
MOST_UNREAD = LONGEST_DRAFT + 1  # A drafter that is further behind catches up before it drafts.
KEPT_PER_STEP = 0.998  # A drafter's record fades, so that one out of use gets another try.


class Speculator:
    def __init__(
        self,
        drafter: Drafter | None,
        pace: Pace,
        send: Callable[[Event], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._drafter = drafter
        self._pace = pace  # The drafter's steps have one of their own.
        self._send = send
        self._clock = clock
        self._chance = Chance(prior=0.75)
        self._seconds_per_guess: deque[float] = deque(maxlen=SAMPLES)
        self._guessed: dict[Sequence, tuple[int, list[int]]] = {}  # Where, and what.
        self._costs: dict[int, StepCosts] = {}
        self._batch: set[int] = set()
        self._lap_started, self._drafted = 0.0, 0

    def lengths(self, batch: list[Sequence], memory: MemoryPlan) -> dict[Sequence, int]:
        """The drafts that would pay now."""
        if {sequence.id for sequence in batch} != self._batch or not batch:
            return {}
        if any(sequence.computed < len(sequence.tokens) - 1 for sequence in batch):  # Was paused.
            return {}
        offers = (offer for sequence in batch for offer in self._offers(sequence, memory))
        longest = max(len(sequence.tokens) for sequence in batch)
        most = min(MOST_DRAFTED, memory.checked_per_step(longest) - len(batch))
        counts = Counter(o.owner for o in self._costs[len(batch)].choose(offers, max(most, 0)))
        return {sequence: counts[sequence.id] for sequence in batch if counts[sequence.id]}

    def draft(self, batch: list[Sequence], memory: MemoryPlan) -> None:
        """Give drafts to those of the sequences that should have one."""
        for sequence, length in self.lengths(batch, memory).items():
            started = self._clock()
            sequence.state.reserve(memory.capacity(len(sequence.tokens)))
            if self._drafter and self._prefers_drafter(sequence):
                sequence.propose(self._guess(self._drafter, sequence, length, memory))
            else:
                sequence.propose(sequence.lookup.guess[:length])
            self._drafted += length
            self._lap_started += self._clock() - started  # A lap times the checking alone.

    def lap(self, batch: Collection[Sequence]) -> None:
        """A step's tokens are committed. `batch` is empty if the step did more than decode."""
        now, ids = self._clock(), {sequence.id for sequence in batch}
        costs = self._costs.setdefault(len(ids), StepCosts(len(ids)))
        if ids and ids == self._batch:
            costs.record(self._drafted, now - self._lap_started)
        else:
            costs.forget_plain()
        self._batch, self._lap_started, self._drafted = ids, now, 0

        self._chance.fade(KEPT_PER_STEP)
        while self._guessed:
            sequence, (start, guess) = self._guessed.popitem()
            for guessed, token in zip(guess, sequence.tokens[start:], strict=False):
                self._chance.record(guessed == token)

    def keep_up(self, sequence: Sequence, memory: MemoryPlan) -> None:
        """Before a snapshot. A drafter's carries too are of use only at the very position."""
        if self._drafter and self._drafter.layout.carries:
            self._catch_up(
                self._drafter, sequence, len(sequence.tokens) - sequence.computed, memory
            )

    def _offers(self, sequence: Sequence, memory: MemoryPlan) -> Iterator[Offer]:
        sequence.lookup.update(sequence.tokens)
        chances, seconds = sequence.lookup.chances, 0.0
        if self._prefers_drafter(sequence):
            chances = [self._chance.value] * LONGEST_DRAFT
            seconds = min(self._seconds_per_guess, default=0.0)
        # A draft keeps to the memory that its sequence was admitted with.
        room = memory.capacity(len(sequence.tokens)) - len(sequence.tokens)
        for chance in accumulate(chances[: min(room, sequence.writer.tokens_left - 1)], mul):
            yield Offer(chance, seconds, sequence.id)

    def _prefers_drafter(self, sequence: Sequence) -> bool:
        return bool(self._drafter) and [self._chance.value] > sequence.lookup.chances[:1]

    def _guess(
        self, drafter: Drafter, sequence: Sequence, length: int, memory: MemoryPlan
    ) -> list[int]:
        if drafter.unread(sequence) > MOST_UNREAD:
            self._catch_up(drafter, sequence, 1, memory)
        # Each guess is a pass of its own, so these are not timed as one step of that many tokens.
        self._send(Stepping(length * self._pace.begin([(len(sequence.tokens), MOST_UNREAD)])))
        started = self._clock()
        guess = drafter.draft(sequence, length)
        self._seconds_per_guess.append((self._clock() - started) / length)
        self._send(Drafted())
        self._guessed[sequence] = len(sequence.tokens), guess
        return guess

    def _catch_up(
        self, drafter: Drafter, sequence: Sequence, left_unread: int, memory: MemoryPlan
    ) -> None:
        state = sequence.draft_state
        while (count := drafter.unread(sequence) - left_unread) > 0:
            count = min(count, self._pace.most_tokens, memory.tokens_per_step(len(sequence.tokens)))
            self._send(Stepping(self._pace.begin([(state.length, count)])))
            drafter.read(sequence, count)
            drafter.layout.kernels.wait(state.histories, state.carries)
            self._pace.end()
            self._send(Drafted())
