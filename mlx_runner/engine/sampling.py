"""Choosing a token from logits, on the device that holds them.

The choice is the largest of `score + noise`, which is a fair draw from the softmax if the noise is
Gumbel's. Each token's noise is a hash of (seed, position, token), so there is no generator whose
state a restart could lose, and no other request in the batch can disturb it.
"""

import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_runner.kernels import Array, Kernels
from mlx_runner.options import Options

# A ban is lifted if the best remaining token has less than this share of what remains:
# then the model knows no other way on, and to force one would give noise.
CLEAR_ALTERNATIVE = 0.03
COLDEST = 1e-5  # Any temperature below this is greedy.
BLOCK = 128  # Tokens. It divides the published vocabularies' sizes.


@dataclass(frozen=True)
class Draw:
    """Arrays that the device may still be computing."""

    token: Array  # [1]
    is_finite: Array
    ranked: tuple[Array, Array] | None  # Token ids, and their log-probabilities.

    @property
    def arrays(self) -> list[Array]:
        return [self.token, self.is_finite, *(self.ranked or ())]

    def logprobs(self) -> dict[int, float] | None:
        if self.ranked is None:
            return None
        pairs = zip(self.ranked[0].tolist(), self.ranked[1].tolist(), strict=True)
        return dict(sorted(pairs, key=lambda pair: -pair[1]))


class Sampler:
    def __init__(self, kernels: Kernels, options: Options) -> None:
        self.xp: Any = kernels.xp
        self.options = options

    def draw(
        self,
        logits: Array,
        position: int,
        counts: Mapping[int, int],
        banned: Collection[int] = (),
        forced: int | None = None,
        allowed: NDArray[np.bool_] | None = None,
    ) -> Draw:
        """`counts` says how often each token has come in the reply. `allowed` is a mask."""
        xp = self.xp
        logits = logits.astype(xp.float32)
        if forced is not None:
            token = xp.array([forced])
        else:
            scores = self._penalised(logits, counts)
            if allowed is not None:
                scores = xp.where(xp.array(allowed), scores, -math.inf)
                if banned and allowed[list(banned)].sum() == allowed.sum():
                    banned = ()  # The grammar has no other way on.
            token = self._choose(self._without(scores, banned) if banned else scores, position)
        token = token.astype(xp.int32)
        return Draw(token, xp.isfinite(logits.sum()), self._ranked(logits, token))

    def _penalised(self, logits: Array, counts: Mapping[int, int]) -> Array:
        xp, options = self.xp, self.options
        presence, frequency = options.presence_penalty, options.frequency_penalty
        repetition = options.repetition_penalty
        if not counts or (presence, frequency, repetition) == (0, 0, 1):
            return logits
        seen, times = xp.array(list(counts)), xp.array(list(counts.values()), xp.float32)
        scores = logits[seen]
        scores = xp.where(scores > 0, scores / repetition, scores * repetition)
        return self._replaced(logits, seen, scores - presence - frequency * times)

    def _without(self, scores: Array, banned: Collection[int]) -> Array:
        xp = self.xp
        rest = self._replaced(scores, xp.array(list(banned)), -math.inf)
        best_share = 1 / xp.exp(rest - rest.max()).sum()
        return xp.where(best_share >= CLEAR_ALTERNATIVE, rest, scores)

    def _choose(self, scores: Array, position: int) -> Array:
        xp, options = self.xp, self.options
        if options.temperature < COLDEST:
            return scores.argmax(keepdims=True)
        if 0 < options.top_k < len(scores):
            candidates = self._top(scores, options.top_k)
            scores = scores[candidates]
        else:
            candidates = xp.arange(len(scores), dtype=xp.uint32)
        scores = (scores - scores.max()) / options.temperature
        if options.top_p < 1 or options.min_p > 0:
            scores = xp.where(scores >= self._lowest_allowed(scores), scores, -math.inf)
        return candidates[(scores + self._noise(candidates, position)).argmax(keepdims=True)]

    def _lowest_allowed(self, scores: Array) -> Array:
        """The cut that top_p and min_p make, in scores whose largest is zero."""
        xp, options = self.xp, self.options
        lowest = math.log(options.min_p) if options.min_p else -math.inf
        if options.top_p == 1:
            return lowest
        ascending = xp.sort(scores)
        mass = xp.cumsum(xp.exp(ascending))
        in_nucleus = mass > (1 - options.top_p) * mass[-1]
        return xp.maximum(xp.where(in_nucleus, ascending, 0.0).min(), lowest)

    def _noise(self, tokens: Array, position: int) -> Array:
        xp = self.xp
        key = hashlib.blake2b(f"{self.options.seed:x} {position}".encode(), digest_size=8).digest()
        bits = tokens.astype(xp.uint32)
        # Rounds of a multiply-xorshift hash, with half of the key stirred into each.
        for half, multiplier in ((key[:4], 0x7FEB352D), (key[4:], 0x46CA68B5)):
            bits = (bits ^ xp.array(int.from_bytes(half), xp.uint32)) * multiplier
            bits = bits ^ (bits >> 15)
        bits = bits * 0x2C1B3C6D
        uniform = (bits.astype(xp.float32) + 0.5) * (2.0**-32 * (1 - 2.0**-22))
        return -xp.log(-xp.log1p(-uniform))

    def _ranked(self, logits: Array, token: Array) -> tuple[Array, Array] | None:
        xp, count = self.xp, self.options.logprobs
        if count is None:
            return None
        if count:
            best = self._top(logits, min(count, len(logits)))
            token = xp.concatenate([best.astype(xp.int32), token])
        shifted = logits - logits.max()
        return token, shifted[token] - xp.log(xp.exp(shifted).sum())

    def _top(self, scores: Array, count: int) -> Array:
        """On Metal a partition is a whole sort. But the best scores lie in the best blocks."""
        xp, size = self.xp, math.gcd(len(scores), BLOCK)
        if 4 * count * BLOCK > len(scores):
            return xp.argpartition(scores, -count)[-count:]
        blocks = xp.argpartition(scores.reshape(-1, size).max(axis=1), -count)[-count:]
        tokens = (blocks[:, None] * size + xp.arange(size, dtype=blocks.dtype)).reshape(-1)
        return tokens[xp.argpartition(scores[tokens], -count)[-count:]]

    def _replaced(self, scores: Array, tokens: Array, values: Array) -> Array:
        copy = self.xp.array(scores)
        copy[tokens] = values
        return copy
