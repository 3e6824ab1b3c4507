"""Who runs in the next step, and for how many tokens. It is all integers: no weights, no arrays."""

from collections import deque
from typing import Generic, Protocol, TypeVar

from mlx_runner.engine.memory import MemoryPlan
from mlx_runner.engine.prefix_cache import Hit, PrefixCache

MOST_RUNNING = 32
SHARE_WHILE_DECODING = 4  # Others wait for each prefill chunk, so then it is a quarter the size.


class Schedulable(Protocol):
    tokens: list[int]  # The prompt, and the reply so far.
    image_bytes: int  # What it needs besides its state, until its images have been read.

    @property
    def keys(self) -> list[int]:
        """Its tokens, as the prefix cache compares them."""

    @property
    def computed(self) -> int:
        """How many of the tokens its state covers."""

    @property
    def next_stop(self) -> int:
        """The length that its next chunk may reach."""

    def start(self, hit: Hit) -> None: ...

    def pause(self) -> None:
        """Give up the state. It can be computed again from the tokens."""


Job = TypeVar("Job", bound=Schedulable)


class Scheduler(Generic[Job]):
    def __init__(self, memory: MemoryPlan, cache: PrefixCache) -> None:
        self.memory = memory
        self.cache = cache
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # The oldest comes first.

    @property
    def reserved(self) -> int:
        return sum(map(self._needs, self.running))

    def remove(self, job: Job) -> None:
        (self.running if job in self.running else self.waiting).remove(job)

    def pause_youngest(self) -> None:
        job = self.running.pop()
        job.pause()
        self.waiting.appendleft(job)

    def plan(self) -> list[tuple[Job, int]]:
        """Under pressure the cache goes first, then the youngest. The oldest always runs."""
        is_crowded = self._is_crowded()
        while self._is_crowded():
            self.pause_youngest()
        while not is_crowded and self.waiting and self._has_room_for(self.waiting[0]):
            job = self.waiting.popleft()
            job.start(self.cache.find(job.keys))
            self.running.append(job)
        self.cache.shrink_to(self.memory.state - self.reserved)
        return self._share_step()

    def _is_crowded(self) -> bool:
        return len(self.running) > 1 and self.reserved > self.memory.state

    def _has_room_for(self, job: Job) -> bool:
        fits = self.reserved + self._needs(job) <= self.memory.state
        return not self.running or (fits and len(self.running) < MOST_RUNNING)

    def _needs(self, job: Job) -> int:
        # A job whose state covers all its tokens is about to compute one that is not yet read.
        return self.memory.sequence_bytes(max(len(job.tokens), job.computed + 1)) + job.image_bytes

    def _share_step(self) -> list[tuple[Job, int]]:
        """A token for each job that decodes. Prefills share a chunk equally, if they can use it."""
        wants = {job: max(1, job.next_stop - job.computed) for job in self.running}
        work = [(job, 1) for job, want in wants.items() if want == 1]
        prefilling = sorted((job for job in wants if wants[job] > 1), key=wants.__getitem__)
        if prefilling:
            reach = max(job.computed + min(wants[job], self.memory.chunk) for job in prefilling)
            left = self.memory.tokens_per_step(reach)
            left //= SHARE_WHILE_DECODING if work else 1
            for served, job in enumerate(prefilling):
                count = max(1, min(wants[job], left // (len(prefilling) - served)))
                work.append((job, count))
                left -= count
        return work
