"""Decide how long a cycle may go on.

People repeat a sentence two or three times, a line of code a dozen, and a zero in a table
hundreds. So the less a cycle resembles language, the longer it may run before it is a loop.
"""

import re
from collections import Counter
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from .cycles import MIN_COPIES, Cycle, Tape
from .request import Request
from .words import Kind, is_mostly_numbers, numbers, reads_as_prose, split, vocabulary


class Style(Enum):
    PROSE = auto()
    CODE = auto()
    DATA = auto()


class Change(Enum):
    """How one copy differs from the next."""

    NONE = auto()
    COUNTING = auto()
    IRREGULAR = auto()


class Limit(NamedTuple):
    """Both must be reached. Size is in UTF-8 bytes, which are fair to every script."""

    copies: int
    size: int


# Reaching any one limit makes a loop. Code or data that changes irregularly is information.
LIMITS = {
    (Style.PROSE, Change.NONE): (Limit(4, 280), Limit(3, 520)),
    (Style.CODE, Change.NONE): (Limit(5, 400), Limit(3, 900)),
    (Style.DATA, Change.NONE): (Limit(8, 1600), Limit(3, 4000)),
    (Style.PROSE, Change.COUNTING): (Limit(12, 400), Limit(8, 700), Limit(5, 1200)),
    (Style.CODE, Change.COUNTING): (Limit(36, 1200), Limit(16, 6000)),
    (Style.DATA, Change.COUNTING): (Limit(300, 1600),),
    (Style.PROSE, Change.IRREGULAR): (Limit(64, 4000),),
}
# For code that only hands back the end of its prompt with the next number in it.
ECHO_LIMIT = Limit(16, 700)

OVERSHOOT = 1.25  # Models lose count, so they get somewhat more than was asked for.
SPARE_COPIES = 2
LONGEST_LIST = 1024  # A larger number in a prompt is more likely a year or a price.
LONGEST_COUNT = 100_000
OPENING_NUMBERS = frozenset({0, 1, 2})  # The first item often differs, so a run may open at 2.

EXAMINED_COPIES = 12
EXAMINED_CHARS = 4096
REREAD_GROWTH = 1.4
MIN_STEPS = 3
MIN_STEADY_SHARE = 0.7  # Clocks and version numbers roll over now and then.

_CLOCK_TIME = re.compile(r"\d\d:\d\d")


class Pattern:
    """What a cycle is made of, judged from its latest few copies."""

    def __init__(self, cycle: Cycle, text: Tape, request: Request, *, exact: bool) -> None:
        self._cycle = cycle
        self._text = text
        examined = min(cycle.length, EXAMINED_CHARS, EXAMINED_COPIES * cycle.length / cycle.copies)
        latest = text.read(cycle.end - int(examined), cycle.end)
        self._bytes_per_char = len(latest.encode(errors="replace")) / len(latest)
        self._words = split(latest)[1:-1]  # The ends may be cut in mid-word.
        self._vocabulary = vocabulary(self._words)
        self._style = self._find_style(is_log=not exact and bool(_CLOCK_TIME.search(latest)))
        self._change = Change.NONE if exact else self._find_change()
        self._limits = self._find_limits(request)
        self._asked = max(request.times, self._implied_copies(request))

    def still_describes(self, cycle: Cycle) -> bool:
        """Whether this is the same cycle, and has grown too little to be worth reading again."""
        old = self._cycle
        is_same = (cycle.start, cycle.second_copy) == (old.start, old.second_copy)
        return is_same and cycle.length < REREAD_GROWTH * old.length

    def is_requested(self, cycle: Cycle) -> bool:
        return self._asked >= MIN_COPIES and cycle.copies <= self._asked * OVERSHOOT + SPARE_COPIES

    def is_too_long(self, cycle: Cycle, since: int) -> bool:
        """Whether the part of the cycle after the offset `since` reaches a limit."""
        length = min(cycle.length, cycle.end - since)
        copies = cycle.copies * (length / cycle.length)
        size = length * self._bytes_per_char
        return any(copies >= limit.copies and size >= limit.size for limit in self._limits)

    def _find_limits(self, request: Request) -> tuple[Limit, ...]:
        kind = (self._style, self._change)
        if kind == (Style.CODE, Change.COUNTING) and request.is_echoed_by(self._words):
            return (*LIMITS[kind], ECHO_LIMIT)
        return LIMITS.get(kind, ())

    def _implied_copies(self, request: Request) -> int:
        """The largest number in the prompt that could be the length of this cycle."""
        if not self._could_answer(request):
            return 0
        counts = request.counts
        if self._style is not Style.PROSE:
            counts = counts | {request.lines}  # One result for each line of input.
        is_count = (self._style, self._change) == (Style.DATA, Change.COUNTING)
        longest = LONGEST_COUNT if is_count else LONGEST_LIST
        return max((count for count in counts if count <= longest), default=0)

    def _could_answer(self, request: Request) -> bool:
        """A list of 100 birds is not one bird 100 times, nor a list that sticks at the 17th."""
        if self._change is Change.NONE:
            named = request.quoted if self._style is Style.PROSE else request.vocabulary
            return bool(self._words) and self._vocabulary <= named
        if self._vocabulary <= request.vocabulary:
            return True
        first = self._numbers_between(self._cycle.start, self._cycle.second_copy)
        return not first or not (OPENING_NUMBERS | request.counts).isdisjoint(first)

    def _find_style(self, *, is_log: bool) -> Style:
        if is_log or not self._vocabulary or is_mostly_numbers(self._words):
            return Style.DATA
        is_sentence = len(self._vocabulary) > 1 and reads_as_prose(self._words)
        return Style.PROSE if is_sentence else Style.CODE

    def _find_change(self) -> Change:
        if all(word.kind is Kind.SYMBOL for word in self._words):
            return Change.IRREGULAR  # A drawing: what changes is the spacing.
        values = numbers(self._words)
        columns = len(self._numbers_between(self._cycle.last_copy, self._cycle.end))
        is_counting = all(_is_steady(values[column::columns]) for column in range(columns))
        return Change.COUNTING if is_counting else Change.IRREGULAR

    def _numbers_between(self, start: int, end: int) -> list[int]:
        return numbers(split(self._text.read(start, min(end, start + EXAMINED_CHARS))))


def _is_steady(series: list[int]) -> bool:
    """Whether a number mostly moves by the same step, which may be zero."""
    steps = Counter(after - before for before, after in pairwise(series))
    return steps.total() >= MIN_STEPS and max(steps.values()) >= MIN_STEADY_SHARE * steps.total()
