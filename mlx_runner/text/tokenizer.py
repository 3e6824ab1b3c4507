"""What the tokenizers have in common: control tokens, and how to keep typed ones as text."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property

from mlx_runner.text.vocabulary import Vocabulary

# Put inside a control token's text, this stops it from being recognised. Encoding then drops it.
# It is random, so that no text holds it already.
BREAK = "\ufdd0" + "".join(chr(0xE000 + secrets.randbelow(0x1000)) for _ in range(6))


class Tokenizer(ABC):
    def __init__(
        self, vocabulary: Vocabulary, controls: dict[str, int], opening: list[int]
    ) -> None:
        self.vocabulary = vocabulary
        self.controls = controls
        self.opening = opening  # What a raw text starts with: usually BOS, or nothing.
        self._any_control = any_of(controls)
        self._inside_control = re.compile(f"(?={self._any_control.pattern}).", re.DOTALL)

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Control tokens in `text` become their ids, unless they went through `as_text`."""

    def as_text(self, text: str) -> str:
        return self._inside_control.sub(lambda first: first[0] + BREAK, text)

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, [*self.vocabulary.pieces, *self.vocabulary.added.values()]))

    def _split(self, text: str) -> Iterator[str | int]:
        """The control tokens of `text` as ids, and the plain stretches between them."""
        for index, part in enumerate(self._any_control.split(text)):
            if index % 2:
                yield self.controls[part]
            elif part:
                yield part.replace(BREAK, "")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
