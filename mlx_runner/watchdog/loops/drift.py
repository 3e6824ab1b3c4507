"""Find restatement: the same phrases again and again, in no fixed order.

Phrases are kept as hashes, which are much smaller than their words.
"""

from collections import Counter, deque

from .words import PHRASE_WORDS, Kind, Word, phrases, spellings

MEMORY_WORDS = 8192  # A phrase is remembered for between one and two times this many words.
RECENT_NUMBERS = 4

FREE_USES = 3  # A draft, its revision and the final answer may all say the same.
STALENESS_LIMIT = 170.0  # In words of prose.
PROSE_COST = 1.0
GLYPH_COST = 0.6
NAME_COST = 0.05  # Code and data reuse their names all the time.
NOVELTY_REFUND = 2.0  # So a verse pays for the refrain that follows it.


class Drift:
    """Keeps a balance that worn phrases raise and new ones pay off."""

    def __init__(self, prompt: str) -> None:
        self._phrase: deque[str] = deque(maxlen=PHRASE_WORDS)
        self._gist: deque[str] = deque(maxlen=PHRASE_WORDS)  # The phrase without its counters.
        self._recent_numbers: deque[int] = deque(maxlen=RECENT_NUMBERS)
        self._uncopied = Counter(phrases(spellings(prompt)))
        self._uses: dict[int, int] = {}
        self._older_uses: dict[int, int] = {}
        self._words_seen = 0
        self._staleness = 0.0
        self.stale_since = 0
        self.copied_until = 0  # The offset of the last phrase that was taken from the prompt.

    @property
    def is_stuck(self) -> bool:
        return self._staleness >= STALENESS_LIMIT

    def forgive(self) -> None:
        self._staleness = 0.0

    def add(self, word: Word) -> None:
        if not self._staleness:
            self.stale_since = word.offset
        self._phrase.append(word.text)
        self._gist.append("" if self._is_counter(word) else word.text)
        if self._take_from_prompt(hash(tuple(self._phrase))):
            self.copied_until = word.offset
            uses = 1
        else:
            uses = self._count_use(hash(tuple(self._gist)))
        if uses == 1:
            self._staleness = max(0.0, self._staleness - NOVELTY_REFUND)
        elif uses > FREE_USES:
            self._staleness += _cost(word)

    def _is_counter(self, word: Word) -> bool:
        """Whether a word only numbers an item, which makes nothing new of it."""
        if not word.text.isdecimal():
            return word.kind is Kind.NUMERAL
        number = int(word.text)
        follows = number - 1 in self._recent_numbers
        self._recent_numbers.append(number)
        return follows

    def _take_from_prompt(self, phrase: int) -> bool:
        """The reply may use a phrase as often as the prompt does before it counts at all."""
        if not self._uncopied.get(phrase):
            return False
        self._uncopied[phrase] -= 1
        return True

    def _count_use(self, phrase: int) -> int:
        self._words_seen += 1
        if self._words_seen % MEMORY_WORDS == 0:
            self._older_uses, self._uses = self._uses, {}
        uses = self._uses[phrase] = 1 + (self._uses.get(phrase) or self._older_uses.get(phrase, 0))
        return uses


def _cost(word: Word) -> float:
    if word.kind is Kind.GLYPH:
        return GLYPH_COST
    if word.is_prose:
        return PROSE_COST
    return NAME_COST if word.kind is Kind.LETTERS and len(word.text) > 1 else 0.0
