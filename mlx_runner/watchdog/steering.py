"""Leading a reply out of a loop: for a while, it may not go on as it has before."""

from collections import defaultdict
from collections.abc import Collection, Sequence

CONTEXT = 3  # Tokens. A token is banned if it has already followed the latest ones.
DURATION = 96  # Tokens. Any longer, and a reply that has recovered could not name things twice.


class Steering:
    def __init__(self) -> None:
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._indexed = CONTEXT
        self._until = 0

    def begin(self, tokens: Sequence[int]) -> None:
        self._until = len(tokens) + DURATION

    def banned(self, tokens: Sequence[int]) -> Collection[int]:
        if len(tokens) >= self._until:
            return ()
        for index in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[index - CONTEXT : index])].add(tokens[index])
        self._indexed = max(self._indexed, len(tokens))
        return self._followers.get(tuple(tokens[-CONTEXT:]), ())
