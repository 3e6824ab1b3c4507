"""A line of prose: its bullet, quote bar or heading, and how it wraps."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rich.console import Console
from rich.text import Text

from mlx_runner.cli.chat.markdown.inline import styled

HEADING = re.compile(r" {0,3}#{1,6} +(?=\S)")
MARGIN = re.compile(r"(?P<indent>\s*(?:>(?: +|$))*)(?:(?P<bullet>[-*+] )|(?P<number>\d+[.)] ))?")


@dataclass(frozen=True)
class Layout:
    """How the rest of a line becomes rows."""

    paint: Callable[[str], Text]
    margin: str = ""  # Of the first row.
    hanging: str = ""  # Of the others.
    begun: Text = field(default_factory=Text)  # What the first row already holds.

    def rows(self, source: str, console: Console) -> list[Text]:
        return self._with_margins(self._wrapped(source, console))

    def advance(self, source: str, console: Console) -> tuple[list[Text], "Layout"]:
        """The rows that `source` fills, and the layout of what follows it on the line."""
        *full, last = self._wrapped(source, console)
        margin = self.hanging if full else self.margin
        return self._with_margins(full), replace(self, margin=margin, begun=last)

    def _wrapped(self, source: str, console: Console) -> list[Text]:
        width = max(console.width - len(self.hanging), 2)
        return list((self.begun + self.paint(source)).wrap(console, width, tab_size=4))

    def _with_margins(self, rows: list[Text]) -> list[Text]:
        return [
            Text.assemble((self.hanging if index else self.margin, "cyan"), row)
            for index, row in enumerate(rows)
        ]


def lay_out(line: str, width: int) -> tuple[Layout, str]:
    """The layout that the start of a line asks for, and the rest of the line."""
    if heading := HEADING.match(line):
        return Layout(_as_heading), line[heading.end() :]
    start = MARGIN.match(line)
    if not start or start.end() > width // 2:
        return Layout(styled), line
    indent = start["indent"].expandtabs(4).replace(">", "│")
    marker = "• " if start["bullet"] else start["number"] or ""
    return Layout(styled, indent + marker, indent + " " * len(marker)), line[start.end() :]


def _as_heading(source: str) -> Text:
    return Text.assemble(styled(source), style="bold magenta")
