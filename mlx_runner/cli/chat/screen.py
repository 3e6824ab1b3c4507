"""The bottom of the terminal: settled rows scroll away for good, and a draft is drawn over."""

import math
from itertools import takewhile

from rich.console import Console
from rich.text import Text

# Terminals that know this pair show all that is between them at once. The others ignore it.
BEGIN_FRAME, END_FRAME = "\x1b[?2026h", "\x1b[?2026l"
UP, ERASE_BELOW = "\x1b[A", "\x1b[J"


class Screen:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._draft: list[Text] = []

    def draw(self, settled: list[Text], draft: list[Text]) -> None:
        """One write, which starts at the first row that differs from what is there."""
        draft = self._within_reach(draft)
        rows = settled + draft
        pairs = zip(self._draft, rows, strict=False)
        kept = len(list(takewhile(lambda pair: _look_alike(*pair), pairs)))
        stale, fresh, self._draft = self._draft[kept:], rows[kept:], draft
        if stale or fresh:
            frame = BEGIN_FRAME + self._erasing(stale) + self._painting(fresh) + END_FRAME
            self._console.file.write(frame)
            self._console.file.flush()

    def _within_reach(self, draft: list[Text]) -> list[Text]:
        """The cursor cannot go back to a row that has left the window."""
        width, height = self._console.size
        rows = [part for row in draft for part in row.wrap(self._console, width)]
        return rows[-max(height - 2, 1) :]

    def _erasing(self, rows: list[Text]) -> str:
        width = self._console.width  # If the window has shrunk, its rows have wrapped.
        height = sum(math.ceil(row.cell_len / width) or 1 for row in rows)
        return f"\r{UP * height}{ERASE_BELOW}"

    def _painting(self, rows: list[Text]) -> str:
        with self._console.capture() as capture:
            for row in rows:
                self._console.print(row, soft_wrap=True)
        return capture.get()


def _look_alike(one: Text, other: Text) -> bool:
    return one == other and one.style == other.style
