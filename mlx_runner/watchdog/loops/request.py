"""Read from a prompt how many copies of something the reply may rightly hold."""

import math
import re

from .words import HAN_NUMERALS, SPELLED_VALUES, Word, phrases, spellings, split, vocabulary

EDGE_CHARS = 2000  # In a long prompt, instructions come before or after the material.

_NAMES = {**SPELLED_VALUES, "dozen": 12}
_NAME = "(?:{})".format("|".join(_NAMES))
# "1,000", "16x16", "two hundred and five" or "五十", but not a price or a decimal.
_COUNT = (
    r"(?<![\d.$€£])\d{1,6}(?:,\d{3}|\s?[x×]\s?\d{1,3}|\sby\s\d{1,3})?(?!\d|\.\d)"
    rf"|\b{_NAME}(?:(?:[ -]|\sand\s){_NAME}){{0,5}}\b"
    rf"|[{HAN_NUMERALS}]{{1,8}}"
)
_TIMES = (
    r"(?:times|x|copies|repetitions|repeats|mal|fois|veces|vezes|volte|keer|razy|kez|раза?)\b"
    r"|[×次遍回번]"
)
_ANY_COUNT = re.compile(_COUNT)
# "50 times", but not "50 times 12" or "50 times as many".
_REPEAT_COUNT = re.compile(rf"({_COUNT})[ -]?(?:more )?(?:{_TIMES})(?! ?\d| as\b)")
_QUOTATION = re.compile(r"""["“„«「].+?["”“»」]|(?<!\w)['‘].+?['’](?!\w)""")
_HAN_VALUES = dict(zip(HAN_NUMERALS, (*range(11), 100, 1000), strict=True))


class Request:
    """What a prompt says about repetition.

    Attributes:
        times: The largest outright demand, as in "write it 50 times".
        counts: Every number, since any may be the length of a list or a table.
        lines: How many lines the prompt has.
        vocabulary: The words it uses.
        quoted: The words it puts in quotation marks.
    """

    def __init__(self, prompt: str) -> None:
        edges = _edges(prompt).lower()
        self.times = max(map(_value, _REPEAT_COUNT.findall(edges)), default=0)
        self.counts = {_value(count) for count in _ANY_COUNT.findall(edges)}
        self.lines = prompt.count("\n")
        self.vocabulary = vocabulary(split(edges))
        self.quoted = vocabulary(split(" ".join(_QUOTATION.findall(edges))))
        self._last_phrases = set(phrases(spellings(prompt[-EDGE_CHARS:])))

    def is_echoed_by(self, words: list[Word]) -> bool:
        return not self._last_phrases.isdisjoint(phrases([word.text for word in words]))


def _edges(prompt: str) -> str:
    if len(prompt) <= 2 * EDGE_CHARS:
        return prompt
    return f"{prompt[:EDGE_CHARS]}\n{prompt[-EDGE_CHARS:]}"


def _value(count: str) -> int:
    if count[0].isdecimal():
        return math.prod(map(int, re.findall(r"\d+", count.replace(",", ""))))  # A 16x16 grid.
    if count[0] in _HAN_VALUES:
        return _add_up([_HAN_VALUES[numeral] for numeral in count])
    return _add_up([_NAMES[name] for name in re.split(r"[\s-]", count) if name != "and"])


def _add_up(parts: list[int]) -> int:
    """Combine the parts of a spelled number: 2, 100, 5, 10, 3 make 253."""
    terms: list[int] = []
    for part in parts:
        factor = 0
        while terms and terms[-1] < part:
            factor += terms.pop()
        terms.append(part * (factor or 1))
    return sum(terms)
