"""Reading a reply token by token: whole characters, thinking apart, and no part of a stop string.

Text is held back only while it may be the start of a marker, so each token costs the same.
"""

import codecs
from collections.abc import Sequence
from enum import Enum, auto

THINK_START, THINK_END = "<think>", "</think>"


class Thinking(Enum):
    NEVER = auto()
    POSSIBLE = auto()  # The model may open a thought as its first words.
    OPEN = auto()


class Scanner:
    """Passes text on up to the first of some markers."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self.held = ""

    def feed(self, text: str) -> tuple[str, str | None]:
        """The text that is now safe, and once a marker has come, whatever follows it."""
        text, self.held = self.held + text, ""
        if found := [(at, len(m)) for m in self._markers if (at := text.find(m)) >= 0]:
            start, length = min(found)
            return text[:start], text[start + length :]
        safe = min((_partial_start(text, marker) for marker in self._markers), default=len(text))
        self.held = text[safe:]
        return text[:safe], None


class ReplyReader:
    def __init__(self, thinking: Thinking, stops: Sequence[str], drops_first_space: bool) -> None:
        self.stopped = False
        self._phase = thinking
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._opening = ""
        self._thought = Scanner([f"\n{THINK_END}", THINK_END])
        self._answer = Scanner(stops)
        self._drops_first_space = drops_first_space
        self._drops_newlines = False  # Those around a tag belong to the tag.

    @property
    def is_thinking(self) -> bool:
        return self._phase is Thinking.OPEN

    def feed(self, piece: bytes, *, last: bool = False) -> tuple[str, str]:
        """The thinking and the answer that this token adds. The `last` frees what was held."""
        text, thought = self._characters.decode(piece, last), ""
        if text and self._drops_first_space:
            text, self._drops_first_space = text.removeprefix(" "), False
        if self._phase is Thinking.POSSIBLE:
            text = self._read_opening(text, last)
        if self._phase is Thinking.OPEN:
            thought, rest = self._thought.feed(self._without_newlines(text))
            if rest is None:
                return thought + (self._thought.held if last else ""), ""
            text, self._phase, self._drops_newlines = rest, Thinking.NEVER, True
        answer, rest = self._answer.feed(self._without_newlines(text))
        self.stopped = rest is not None
        return thought, answer + (self._answer.held if last else "")

    def _read_opening(self, text: str, last: bool) -> str:
        self._opening += text
        words = self._opening.lstrip()
        if words.startswith(THINK_START):
            self._phase, self._drops_newlines = Thinking.OPEN, True
            return words.removeprefix(THINK_START)
        if THINK_START.startswith(words) and len(self._opening) < 32 and not last:
            return ""
        self._phase = Thinking.NEVER
        return self._opening

    def _without_newlines(self, text: str) -> str:
        if self._drops_newlines:
            text = text.lstrip("\n")
            self._drops_newlines = not text
        return text


def _partial_start(text: str, marker: str) -> int:
    """Where an unfinished `marker` may begin at the end of `text`."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
