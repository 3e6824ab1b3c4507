"""All that a command says besides its answer. It goes to stderr."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import platformdirs
from rich.console import Console
from rich.text import Text

from mlx_runner.text.printable import printable

if TYPE_CHECKING:  # Most commands never show a bar, and start sooner without it.
    from rich.progress import Progress

LONG_PREFILL_SECONDS = 1.0
PLAIN_REPORT_SECONDS = 5.0

FINISH_NOTICES = {
    "length": "The reply reached its limit: max_tokens, the context or the memory.",
    "timeout": "The reply reached its timeout.",
}

console = Console(stderr=True, highlight=False, soft_wrap=True)


def notice(message: str, style: str = "yellow") -> None:
    console.print(Text(printable(message), style))


class PrefillProgress:
    """A bar for a prompt that takes a while to read; without a terminal, a line now and then."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._due: float | None = None

    def update(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done >= total:
            self.close()
        elif self._due is None and total - done < 4 * done:  # It may be over in a moment.
            self._due = now + LONG_PREFILL_SECONDS
        elif console.is_terminal and now >= (self._due or now):
            if self._bar is None:
                from rich.progress import (
                    BarColumn,
                    MofNCompleteColumn,
                    Progress,
                    TimeRemainingColumn,
                )

                columns = (
                    "Reading the prompt",
                    BarColumn(),
                    MofNCompleteColumn(),
                    TimeRemainingColumn(),
                )
                self._bar = Progress(
                    *columns, console=console, transient=True, redirect_stdout=False
                )
                self._bar.add_task("")
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        elif now >= (self._due or now):
            notice(f"Reading the prompt: {done}/{total} tokens", "dim")
            self._due = now + PLAIN_REPORT_SECONDS

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = self._due = None


class Reporter(logging.Handler):
    """Shows the library's log. Whoever shows a stream's incidents clears `shows_incidents`."""

    def __init__(self) -> None:
        super().__init__()
        self.prefill = PrefillProgress()
        self.shows_incidents = True

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "prefill", None):
            self.prefill.update(*progress)
        elif record.name == "mlx_runner.stack":
            _save_stack(record.getMessage())
        elif self.shows_incidents or not hasattr(record, "incident"):
            notice(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")


@contextmanager
def reporting() -> Iterator[Reporter]:
    log, reporter = logging.getLogger("mlx_runner"), Reporter()
    log.setLevel(logging.DEBUG)
    log.addHandler(reporter)
    try:
        yield reporter
    finally:
        log.removeHandler(reporter)
        reporter.prefill.close()


def _save_stack(report: str) -> None:
    try:
        path = platformdirs.user_log_path("mlx-runner", ensure_exists=True) / "last-fault.log"
        path.write_text(report, "utf-8")
    except OSError:
        notice(report, "dim")
