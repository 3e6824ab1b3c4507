"""The supervisor's view of one worker: what it has been told, and which answers are progress."""

from mlx_runner.protocol import (
    Cancel,
    Cancelled,
    Decoded,
    Drafted,
    Event,
    Generate,
    Language,
    Load,
    Looked,
    Prefilled,
    Preparing,
    Ready,
    Recovered,
    Refused,
    Stepping,
)
from mlx_runner.watchdog.clock import StallClock
from mlx_runner.watchdog.process import WorkerProcess
from mlx_runner.watchdog.settings import Watchdog


class Worker:
    def __init__(self, order: Load) -> None:
        self.process = WorkerProcess()
        self.process.send(order)
        self.clock = StallClock()
        self.knows_language = False
        self.is_ready = False
        self.prefilled: dict[int, int] = {}  # For each request that it has, the tokens computed.
        self.cancelling: dict[int, Watchdog] = {}

    @property
    def has_work(self) -> bool:
        return bool(self.prefilled or self.cancelling) or not self.is_ready

    def teach(self, language: Language) -> None:
        self.process.send(language)
        self.knows_language = True

    def start(self, request: Generate) -> None:
        self.process.send(request)
        self.prefilled[request.id] = 0

    def cancel(self, request: Generate) -> None:
        if self.prefilled.pop(request.id, None) is not None:
            self.process.send(Cancel(request.id))
            self.cancelling[request.id] = request.options.watchdog

    def note(self, event: Event) -> None:
        """Steps that run but deliver nothing are no progress."""
        match event:
            case Preparing():
                self.clock.progress(is_preparing=True)
            case Ready():
                self.is_ready = True
                self.clock.progress()
            case Stepping(allowance):
                self.clock.allowance = allowance
            case Prefilled(id, done) if self.prefilled.get(id, done) != done:
                self.prefilled[id] = done
                self._end_long_step()
            case Prefilled(id) if id in self.cancelling:
                self.clock.progress()
            case Looked() | Drafted():
                self._end_long_step()
            case Decoded(id, finish_reason=finish_reason):
                if finish_reason:
                    self.prefilled.pop(id, None)
                self.clock.progress()
            case Recovered(id) | Refused(id) if id in self.prefilled:
                self.clock.progress()
            case Cancelled(id):
                del self.cancelling[id]
                if not self.has_work:
                    self.clock.progress()

    def _end_long_step(self) -> None:
        self.clock.progress()
        self.clock.allowance = 0
