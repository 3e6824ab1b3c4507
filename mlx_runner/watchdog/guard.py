"""The watchdog's part in the commit step: it watches a reply's tokens, and steers the next one."""

import codecs
import math
from collections import deque
from collections.abc import Collection, Sequence

from mlx_runner.results import Incident, IncidentAction
from mlx_runner.watchdog.loops import Loop, LoopDetector
from mlx_runner.watchdog.settings import Watchdog
from mlx_runner.watchdog.steering import Steering

THINKING_BUDGET = 32_768  # The output length that Qwen3.5's makers advise for most questions.
ANSWER_ROOM = 8192  # The answer keeps a quarter of the reply, up to this much.
SHORTEST_DIVIDED_REPLY = 32  # A shorter one has no room for both a thought and an answer.
MOST_STEERS = 3
SAMPLE_SHOWN = 60


class Guard:
    def __init__(
        self,
        watchdog: Watchdog,
        max_tokens: int,
        prompt: str,
        closing_tokens: Sequence[int],
        is_thinking: bool,
    ) -> None:
        self._on_loop = watchdog.on_loop
        self._budget = thinking_budget(watchdog, max_tokens, len(closing_tokens))
        self._prompt = prompt
        self._closing_tokens = closing_tokens
        self._is_thinking = is_thinking
        self._tokens: list[int] = []
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._detector: LoopDetector | None = None
        self._steering = Steering()
        self._steers = 0
        self._to_insert: deque[int] = deque()
        self._unreported = self._check_budget()

    @property
    def forced(self) -> int | None:
        """The next token, if it is not the model's to choose."""
        return self._to_insert[0] if self._to_insert else None

    @property
    def banned(self) -> Collection[int]:
        return self._steering.banned(self._tokens)

    def observe(self, token: int, piece: bytes, is_thinking: bool) -> Incident | None:
        """An incident whose action is `aborted` ends the reply."""
        self._tokens.append(token)
        if is_thinking != self._is_thinking:
            self._is_thinking, self._detector = (
                is_thinking,
                None,
            )  # An answer may restate a thought.
        if self._to_insert:
            self._to_insert.popleft()
            incident, self._unreported = self._unreported, None
            return incident
        if self._on_loop != "ignore":
            self._detector = self._detector or LoopDetector(self._prompt)
            # A token without text can loop too.
            text = self._characters.decode(piece) if piece else f"<{token}>"
            if loop := self._detector.feed(text):
                return self._answer_loop(loop)
        return self._check_budget()

    def _answer_loop(self, loop: Loop) -> Incident:
        self._detector = None
        action: IncidentAction
        if self._on_loop == "stop":
            action, done = "aborted", "Stopped, as on_loop asks."
        elif self._is_thinking:
            self._to_insert += self._closing_tokens
            action, done = "closed_thinking", "Closed the thought, so that it answers."
        elif self._steers < MOST_STEERS:
            self._steers += 1
            self._steering.begin(self._tokens)
            action, done = "steered", "Steered it away."
        else:
            action, done = "aborted", f"Stopped, after steering it away {self._steers} times."
        sample = loop.sample[:SAMPLE_SHOWN] + ("…" if len(loop.sample) > SAMPLE_SHOWN else "")
        message = (
            f"The model is repeating itself ({sample!r}). {done} "
            "A higher temperature or presence_penalty helps; if it is meant, set on_loop to ignore."
        )
        return Incident("loop", action, len(self._tokens), message)

    def _check_budget(self) -> Incident | None:
        if not self._is_thinking or len(self._tokens) < self._budget:
            return None
        self._to_insert += self._closing_tokens
        message = (
            f"The model was still thinking after {len(self._tokens)} tokens. Closed the thought, "
            "so that it answers. For longer thoughts, raise thinking_budget and max_tokens."
        )
        return Incident("thinking_budget", "closed_thinking", len(self._tokens), message)


def thinking_budget(watchdog: Watchdog, max_tokens: int, closing: int) -> float:
    """Unless it is turned off, the budget leaves room for the answer."""
    wanted = THINKING_BUDGET if watchdog.thinking_budget is None else watchdog.thinking_budget
    if wanted == math.inf or max_tokens < SHORTEST_DIVIDED_REPLY:
        return wanted
    return min(wanted, max_tokens - min(max_tokens // 4, ANSWER_ROOM) - closing)
