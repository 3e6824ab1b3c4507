"""Drafts from a network: a smaller model, or the model's own prediction head.

A drafter has a state of its own for each sequence. It catches up with the sequence only when it is
asked for a draft, so it costs nothing while it is not in use.
"""

from abc import ABC, abstractmethod

from mlx_runner.engine.sequence import Sequence
from mlx_runner.kernels import Array
from mlx_runner.models.decoder import Decoder
from mlx_runner.models.qwen3_5_head import PredictionHead
from mlx_runner.models.state import Layout, State


class Drafter(ABC):
    skipped = 0  # Of a sequence's first tokens, which get no row in the drafter's state.

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def unread(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self.skipped - sequence.draft_state.length

    def read(self, sequence: Sequence, count: int) -> Array:
        """Take in the next `count` of the sequence's tokens. Returns the logits after them."""
        state, xp = sequence.draft_state, self.layout.kernels.xp
        state.reserve(sequence.state.capacity)
        tokens = sequence.tokens[state.length + self.skipped :][:count]
        return self._advance(state, xp.array(tokens, xp.int32), sequence.state)

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        state = sequence.draft_state
        guesses = [sequence.guess(self.read(sequence, self.unread(sequence)), 0)]
        true = state.snapshot()
        while len(guesses) < count:
            guesses.append(sequence.guess(self._advance(state, guesses[-1], None), len(guesses)))
        state.restore(true)
        self.layout.kernels.wait(guesses, state.histories, state.carries)
        return [guess.item() for guess in guesses]

    @abstractmethod
    def _advance(self, state: State, tokens: Array, checked_by: State | None) -> Array:
        """The logits after `tokens`. `checked_by` is the model's state, unless they are a guess."""


class DraftModel(Drafter):
    def __init__(self, model: Decoder, vocab_size: int) -> None:
        super().__init__(model.layout)
        self._model = model
        self._vocab_size = vocab_size

    def _advance(self, state: State, tokens: Array, checked_by: State | None) -> Array:
        # Two models with one tokenizer may still pad their vocabularies to different sizes.
        known = self.layout.kernels.xp.minimum(tokens, self._model.vocab_size - 1)
        logits = self._model(known, [(state, len(tokens))], [len(tokens) - 1])
        return logits[0, : self._vocab_size]


class DraftHead(Drafter):
    skipped = 1  # It reads each token with the model's hidden state at the token before.

    def __init__(self, head: PredictionHead, model: Decoder) -> None:
        super().__init__(head.layout)
        self._head, self._model = head, model
        self._hidden: Array = None

    def _advance(self, state: State, tokens: Array, checked_by: State | None) -> Array:
        if checked_by:  # For a guess the model has none yet, and the head's own stands in.
            self._hidden = self._model.hidden_states(checked_by, state.length, len(tokens))
        embeddings = self._model.embed(tokens)
        batch = self._model.batch_of([(state, len(tokens))])
        self._hidden = self._head(embeddings, self._hidden, batch)[-1:]
        state.length += len(tokens)
        return self._model.logits(self._hidden)[0]
