"""Two ways to show a reply: live Markdown on a terminal, and its plain text anywhere else."""

import logging
import queue
from abc import ABC, abstractmethod

import click
from rich.console import Console
from rich.text import Text

from mlx_runner.cli import terminal
from mlx_runner.cli.chat.markdown import MarkdownStream
from mlx_runner.cli.chat.screen import Screen
from mlx_runner.cli.chat.status import Status
from mlx_runner.printable import printable


class View(ABC):
    """Shows one reply. It must be closed."""

    @abstractmethod
    def write(self, text: str, *, is_thought: bool = False) -> None: ...

    @abstractmethod
    def notice(self, message: str, style: str = "yellow") -> None: ...

    @abstractmethod
    def end_passage(self) -> None:
        """The thought or the answer is over, so a notice belongs after all of it."""

    @abstractmethod
    def refresh(self, status: Status) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class PlainView(View):
    """As in `run`, stdout gets only the answer."""

    def __init__(self, reporter: terminal.Reporter) -> None:
        self._reporter = reporter
        self._in_thought = self._in_line = False

    def write(self, text: str, *, is_thought: bool = False) -> None:
        if not is_thought:
            self._end_thought()
            click.echo(printable(text), nl=False)
            self._in_line = not text.endswith("\n")
        elif terminal.console.is_terminal:
            terminal.console.print(Text(printable(text), "dim"), end="")
            self._in_thought = True

    def notice(self, message: str, style: str = "yellow") -> None:
        self._end_thought()
        if self._in_line and terminal.console.is_terminal:
            terminal.console.print()
        terminal.notice(message, style)

    def end_passage(self) -> None:
        self._end_thought()
        if self._in_line:
            self._in_line = False
            click.echo()

    def refresh(self, status: Status) -> None:
        pass

    def close(self) -> None:
        self._reporter.prefill.close()
        self.end_passage()

    def _end_thought(self) -> None:
        if self._in_thought:
            terminal.console.print("\n")
            self._in_thought = False


class LiveView(View):
    """Nothing else may write while it is open, so it takes over the reporter's messages too."""

    def __init__(self, reporter: terminal.Reporter) -> None:
        self._console = Console(highlight=False)
        self._screen = Screen(self._console)
        self._markdown = MarkdownStream(self._console)
        self._in_thought = False
        self._settled = [Text()]  # Until the next frame.
        self._is_after_gap = True
        self._reading = terminal.Reading()
        self._logged: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._reporter = reporter
        reporter.addFilter(self._divert)

    def write(self, text: str, *, is_thought: bool = False) -> None:
        if is_thought != self._in_thought:
            self.end_passage()
            self._in_thought = is_thought
        self._settle(self._shaded(self._markdown.feed(text)))

    def notice(self, message: str, style: str = "yellow") -> None:
        self._settle([Text(printable(message), style)])

    def end_passage(self) -> None:
        self._settle(self._shaded(self._markdown.finish()))
        self._markdown = MarkdownStream(self._console)
        if not self._is_after_gap:
            self._settle([Text()])

    def refresh(self, status: Status) -> None:
        reading = self._reading
        line = str(reading) if reading.done < reading.total else status.line(self._console.width)
        draft = self._shaded(self._markdown.draft())
        gap = [Text()] if draft or not self._is_after_gap else []
        self._draw([*draft, *gap, Text(line, "dim")])

    def close(self) -> None:
        self._reporter.removeFilter(self._divert)
        self.end_passage()
        self._draw([])

    def _draw(self, draft: list[Text]) -> None:
        while not self._logged.empty():
            self.notice(self._logged.get(), "dim")
        settled, self._settled = self._settled, []
        self._screen.draw(settled, draft)

    def _settle(self, rows: list[Text]) -> None:
        if rows:
            self._settled += rows
            self._is_after_gap = not rows[-1].plain.strip()

    def _shaded(self, rows: list[Text]) -> list[Text]:
        return [Text(row.plain, "dim italic") for row in rows] if self._in_thought else rows

    def _divert(self, record: logging.LogRecord) -> bool:
        """Runs on the supervisor's thread. The reporter gets only what it does not print."""
        if hasattr(record, "incident") or record.name == "mlx_runner.stack":
            return True
        if reading := terminal.Reading.of(record):
            self._reading = reading
        else:
            self._logged.put(record.getMessage())
        return False
