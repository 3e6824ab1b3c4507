"""What all the families share: embed the tokens, pass them through blocks, read off the logits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.config import Config
from mlx_runner.kernels import Array
from mlx_runner.models.layers import Layer, RMSNorm
from mlx_runner.models.mixing import Mixer, Prepared
from mlx_runner.models.state import Batch, Inlay, State
from mlx_runner.models.weights import Weights


def norm(config: Config, weights: Weights, size: int | None = None) -> RMSNorm:
    return RMSNorm(weights, size or config.size("hidden_size"), config.number("rms_norm_eps", 1e-6))


class Block(Layer):
    def __init__(self, config: Config, weights: Weights, mixer: Mixer, mlp: Layer) -> None:
        super().__init__(weights)
        self.input_layernorm = norm(config, weights / "input_layernorm")
        self.mixer = mixer
        self.post_attention_layernorm = norm(config, weights / "post_attention_layernorm")
        self.mlp = mlp
        self._before = self.kernels.traced(self.before)
        self._after = self.kernels.traced(self.after)

    def __call__(self, x: Array, batch: Batch) -> Array:
        rows, gates = self._before(x, batch.rotation)
        return self._after(x, batch.per_sequence(self.mixer.mix, *rows), *gates)

    def before(self, x: Array, rotation: Any) -> Prepared:
        return self.mixer.prepare(self.input_layernorm(x), rotation)

    def after(self, x: Array, mixed: Array, *gates: Array) -> Array:
        x = x + self.mixer.finish(mixed, *gates)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(Layer):
    def __init__(
        self,
        config: Config,
        weights: Weights,
        block: Callable[[Config, Weights, int], Block],
        wavelengths: NDArray[np.float32] | None = None,
    ) -> None:
        super().__init__(weights)
        config.require(hidden_act="silu")
        self.layout = weights.layout
        self.vocab_size = config.size("vocab_size")
        shape = self.vocab_size, config.size("hidden_size")
        self.embed_tokens = self.kernels.linear([weights.tensor("embed_tokens.weight", *shape)])
        self.embed = self.kernels.traced(self.embed_tokens.rows)
        self.layers = [
            block(config, weights / "layers" / index, index)
            for index in range(config.size("num_hidden_layers"))
        ]
        self.norm = norm(config, weights / "norm")
        self.lm_head = None
        if not config.get("tie_word_embeddings"):
            self.lm_head = self.kernels.linear([weights.tensor("lm_head.weight", *shape)])
        self._hidden_slot: int | None = None
        self._wavelengths = None
        if wavelengths is not None:
            self._wavelengths = self.kernels.array(wavelengths, self.kernels.xp.float32)

    def __call__(
        self,
        tokens: Array,
        spans: Sequence[tuple[State, int]],
        wanted: Sequence[int],
        inlays: Sequence[Inlay] = (),
    ) -> Array:
        """Advance each state by its count of the `tokens`. Returns the `wanted` rows' logits."""
        batch = self.batch_of(spans)
        x = self.embed(tokens)
        if inlays:
            batch = self._lay_in(inlays, x, batch)
        for layer in self.layers:
            x = layer(x, batch)
        for state, rows in batch.spans:
            if self._hidden_slot is not None:
                hidden = self.kernels.heads(x[rows], x.shape[1])
                self.kernels.write(state.histories[self._hidden_slot], state.length, hidden)
            state.length += rows.stop - rows.start

        if not wanted:
            return None
        if len(wanted) < len(x):  # The head is the largest matrix: spare it the other rows.
            x = x[self.kernels.xp.array(wanted)]
        return self.logits(self.norm(x))

    def logits(self, hidden: Array) -> Array:
        return (self.embed_tokens if self.lm_head is None else self.lm_head)(hidden)

    def keep_hidden_states(self) -> None:
        """Add them to the history of all new states, for a prediction head to read."""
        self._hidden_slot = self.layout.add_history(1, len(self.norm.weight))

    def hidden_states(self, state: State, start: int, count: int) -> Array:
        assert self._hidden_slot is not None
        kept = state.histories[self._hidden_slot][..., start : start + count, :]
        return self.norm(kept.reshape(count, -1))

    def batch_of(self, spans: Sequence[tuple[State, int]]) -> Batch:
        ends = accumulate(count for _, count in spans)
        rows = [(state, slice(end - n, end)) for (state, n), end in zip(spans, ends, strict=True)]
        rotation = None
        if self._wavelengths is not None:
            positions = [state.length - state.lag + i for state, n in spans for i in range(n)]
            rotation = self.kernels.rotation(self.kernels.xp.array(positions), self._wavelengths)
        return Batch(self.kernels, rows, rotation)

    def _lay_in(self, inlays: Sequence[Inlay], x: Array, batch: Batch) -> Batch:
        """Put images' embeddings into `x`. Returns the batch with their positions."""
        positions = np.empty((len(x), inlays[0].positions.shape[1]), np.int64)
        for state, rows in batch.spans:
            positions[rows] = state.length - state.lag + np.arange(rows.stop - rows.start)[:, None]
        for inlay in inlays:
            x[inlay.rows], positions[inlay.rows] = inlay.embeddings, inlay.positions
        return replace(batch, rotation=self.kernels.axial_rotation(positions, self._wavelengths))
