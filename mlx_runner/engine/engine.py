"""The one decode loop. A single request is a batch of one."""

from collections.abc import Callable
from dataclasses import replace

from mlx_runner.engine.memory import MemoryPlan, is_out_of_memory
from mlx_runner.engine.prefix_cache import PrefixCache
from mlx_runner.engine.sampling import Draw
from mlx_runner.engine.scheduler import Scheduler
from mlx_runner.engine.sequence import Sequence
from mlx_runner.engine.tower import LazyTower
from mlx_runner.engine.viewer import Viewer
from mlx_runner.kernels import Array
from mlx_runner.models.decoder import Decoder
from mlx_runner.models.state import Inlay
from mlx_runner.protocol import (
    Decoded,
    Event,
    Fault,
    Generate,
    Language,
    Prefilled,
    Preparing,
    Recovered,
    Refused,
    Stepping,
)
from mlx_runner.results import Incident
from mlx_runner.watchdog.pace import Pace

CACHE_SHARE = 4  # The prefix cache keeps to a quarter of the memory for state.
SMALLEST_CHUNK = 8


class Engine:
    def __init__(
        self,
        model: Decoder,
        memory: MemoryPlan,
        language: Language,
        pace: Pace,
        send: Callable[[Event], None],
        tower: LazyTower | None = None,
    ) -> None:
        self.model = model
        self.kernels = model.kernels
        self.scheduler = Scheduler[Sequence](memory, PrefixCache(memory.state // CACHE_SHARE))
        self._memory = memory
        self._language = language
        self._pace = pace
        self._send = send
        self._tower = tower
        self._viewer: Viewer | None = None  # Until the first image.
        self._sequences: dict[int, Sequence] = {}

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    def add(self, request: Generate) -> None:
        if self.is_idle and self.scheduler.memory is not self._memory:  # The shortage may be over.
            self.scheduler.memory = self._memory
            self.kernels.limit_buffer_cache(self._memory.buffer_cache)
        if request.options.grammar:  # The first one indexes the vocabulary, which is no stall.
            self._send(Preparing())
        sequence = self._sequences[request.id] = Sequence(
            request, self._language, self.model.layout
        )
        if sequence.album and self._tower:
            self._viewer = self._viewer or Viewer(
                self._tower, self.scheduler, self._send, self._refuse
            )
            self._viewer.admit(sequence)
        self.scheduler.waiting.append(sequence)

    def cancel(self, id: int) -> None:
        if id in self._sequences:
            self._retire(self._sequences[id])

    def step(self) -> None:
        try:
            draws = {s: s.draw() for s in self.scheduler.running if s.logits is not None}
            self.kernels.submit([draw.arrays for draw in draws.values()])
            if self._can_run_ahead(draws):
                # The device goes on with the tokens that it drew, while we read and commit them.
                self._forward(draws)
                self._commit(draws)
            else:
                self._commit(draws)
                self._forward({})
            self._pace.end()
        except Exception as error:
            if not is_out_of_memory(error) or self.scheduler.memory.chunk <= SMALLEST_CHUNK:
                raise
            self._make_room()

    def _can_run_ahead(self, draws: dict[Sequence, Draw]) -> bool:
        """A step run ahead is never undone: even after a reply's last token its state is true."""
        all_decode = len(draws) == len(self._sequences)
        return (
            self.kernels.queues_work and all_decode and all(s.writer.tokens_left > 1 for s in draws)
        )

    def _forward(self, unread: dict[Sequence, Draw]) -> None:
        work = [(s, min(count, self._pace.most_tokens)) for s, count in self.scheduler.plan()]
        inlays: list[Inlay] = []
        if self._viewer:
            work, inlays = self._viewer.prepare(work)
        if not work:
            return
        self._send(Stepping(self._pace.begin([(s.computed, count) for s, count in work])))

        inputs: list[Array] = []
        last_rows: dict[Sequence, int] = {}
        rows = 0
        for sequence, count in work:
            end, rows = sequence.computed + count, rows + count
            sequence.state.reserve(self.scheduler.memory.capacity(max(end, len(sequence.tokens))))
            if sequence in unread:
                inputs.append(unread[sequence].token)
            else:
                tokens = sequence.tokens[sequence.computed : end]
                inputs.append(self.kernels.xp.array(tokens, self.kernels.xp.int32))
            if end >= len(sequence.tokens):
                last_rows[sequence] = rows - 1

        spans = [(sequence.state, count) for sequence, count in work]
        packed = self.kernels.xp.concatenate(inputs)
        logits = self.model(packed, spans, list(last_rows.values()), inlays)
        for row, sequence in enumerate(last_rows):
            sequence.logits = logits[row]
        # State is named too: whatever is left unevaluated would grow the lazy graph without end.
        results = [logits, *((state.histories, state.carries) for state, _ in spans)]
        if unread:
            self.kernels.submit(results)
            return
        self.kernels.wait(results)
        for sequence, count in work:
            sequence.snapshot_if_due()
            if count > 1 or sequence not in last_rows or not sequence.generated:
                total = len(sequence.tokens)
                self._send(Prefilled(sequence.id, sequence.computed, total, sequence.cached))

    def _commit(self, draws: dict[Sequence, Draw]) -> None:
        for sequence, draw in draws.items():
            if not draw.is_finite.item():
                self._send(Fault("numeric", "The model's logits were not finite", sequence.id))
                self._retire(sequence, reusable=False)
                continue
            token = draw.token.item()
            logprobs = draw.logprobs()
            sequence.tokens.append(token)
            chunk, finish_reason = sequence.writer.commit(token)
            self._send(Decoded(sequence.id, chunk, logprobs, finish_reason))
            if finish_reason:
                self._retire(sequence)

    def _refuse(self, sequence: Sequence, message: str) -> None:
        self._send(Refused(sequence.id, message))
        self._retire(sequence)

    def _retire(self, sequence: Sequence, *, reusable: bool = True) -> None:
        del self._sequences[sequence.id]
        self.scheduler.remove(sequence)
        if reusable and sequence.state.capacity:
            self.scheduler.cache.add(sequence.as_entry())

    def _make_room(self) -> None:
        """The plan fitted, but the machine did not. Any state may be half written, so all goes."""
        scheduler, memory = self.scheduler, self.scheduler.memory
        chunk = max(memory.chunk // 4, SMALLEST_CHUNK)
        scheduler.memory = replace(memory, chunk=chunk, state=scheduler.reserved // 2)
        message = (
            f"Memory ran out. Dropped the caches and went on in chunks of {chunk} tokens. "
            "Close other programs, or set a lower memory_limit."
        )
        while scheduler.running:
            sequence = scheduler.running[-1]
            scheduler.pause_youngest()
            incident = Incident("memory", "restarted", sequence.generated, message)
            self._send(Recovered(sequence.id, incident))
        scheduler.cache.shrink_to(0)
        self.kernels.limit_buffer_cache(0)
