"""A table. Its first rows decide the widths of its columns, so the others need not wait."""

import re
from itertools import zip_longest
from typing import Literal

from rich.console import Console
from rich.text import Text

from mlx_runner.cli.chat.markdown.inline import styled

MEASURED_ROWS = 16
NARROWEST_COLUMN = 4
GAP = Text.assemble((" │ ", "dim"))
CELL = re.compile(r"((?:\\.|`[^`]*`|[^|])*)(?:\||$)")
DIVIDER = re.compile(r"[\s|:]*-[\s|:-]*")

Alignment = Literal["left", "center", "right"]


def is_table_row(line: str) -> bool:
    return line.lstrip().startswith("|")


class Table:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._held: list[list[Text]] = []
        self._alignments: list[Alignment] = []  # Known from the divider below the header.
        self._widths: list[int] | None = None

    def add(self, line: str) -> list[Text]:
        """The rows that can no longer change."""
        if self._awaits_divider() and DIVIDER.fullmatch(line):
            self._alignments = [_alignment(cell) for cell in _split(line)]
            return []
        self._held.append(_cells(line))
        if self._widths is None and len(self._held) < MEASURED_ROWS:
            return []
        rows = self.draft()
        self._widths = self._widths or self._measure(self._held)
        self._held = []
        return rows

    def draft(self, open_line: str = "") -> list[Text]:
        """The rows that are held, as they would look if the table ended here."""
        is_divider = self._awaits_divider() and not open_line.strip(" |:-")
        records = self._held + ([_cells(open_line)] if open_line and not is_divider else [])
        widths = self._widths or self._measure(records)
        rows = []
        if self._alignments and self._widths is None:
            header, *records = records
            rows += self._rows([Text.assemble(cell, style="bold") for cell in header], widths)
            rule = "─┼─".join("─" * width for width in widths)
            rows.append(Text(rule[: self._console.width], "dim"))
        return rows + [row for cells in records for row in self._rows(cells, widths)]

    def _awaits_divider(self) -> bool:
        return len(self._held) == 1 and not self._alignments

    def _measure(self, records: list[list[Text]]) -> list[int]:
        columns = zip_longest(*records, fillvalue=Text())
        widths = [max(NARROWEST_COLUMN, *(cell.cell_len for cell in cells)) for cells in columns]
        room = self._console.width - len(GAP) * (len(widths) - 1)
        while widths and sum(widths) > room and max(widths) > NARROWEST_COLUMN:
            widths[widths.index(max(widths))] -= 1
        return widths

    def _rows(self, cells: list[Text], widths: list[int]) -> list[Text]:
        console = self._console
        if len(cells) > len(widths) or sum(widths) + len(GAP) * (len(widths) - 1) > console.width:
            return list(GAP.join(cells).wrap(console, console.width))
        alignments = dict(enumerate(self._alignments))
        columns = [cell.wrap(console, width) for cell, width in zip(cells, widths, strict=False)]
        for index, column in enumerate(columns):
            column.justify(console, widths[index], alignments.get(index, "left"))
        return [
            GAP.join(part or Text(" " * width) for part, width in zip_longest(parts, widths))
            for parts in zip_longest(*columns)
        ]


def _split(line: str) -> list[str]:
    """The pattern also matches the nothing at the end of the line, which is no cell."""
    return [cell.strip() for cell in CELL.findall(line.strip().removeprefix("|"))[:-1]]


def _cells(line: str) -> list[Text]:
    return [styled(cell) for cell in _split(line)]


def _alignment(divider: str) -> Alignment:
    if not divider.endswith(":"):
        return "left"
    return "center" if divider.startswith(":") else "right"
