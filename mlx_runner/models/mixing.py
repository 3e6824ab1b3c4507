"""The two ways in which a token learns of those before it. Only these layers touch state."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from mlx_runner.kernels import Array
from mlx_runner.models.layers import Layer
from mlx_runner.models.state import State
from mlx_runner.models.weights import Weights

Prepared = tuple[Sequence[Array], Sequence[Array]]


class Mixer(Layer):
    """A layer in three parts, of which only the middle one sees a sequence's state.

    rows, gates = prepare(x, rotation)    for all the sequences of a step together
    mixed = mix(state, *rows)             for each by itself
    output = finish(mixed, *gates)        together again
    """

    prepare: Callable[..., Prepared]
    mix: Callable[..., Array]
    finish: Callable[..., Array]


class CausalAttention(Layer):
    """Look up every earlier token. It is exact, and its history grows with the sequence."""

    def __init__(self, weights: Weights, heads: int, kv_heads: int, size: int) -> None:
        super().__init__(weights)
        self.size = size
        self.key_slot = weights.layout.add_history(kv_heads, size)
        self.value_slot = weights.layout.add_history(kv_heads, size)
        weights.layout.add_attention(heads, size)

    def __call__(self, state: State, queries: Array, new_keys: Array, new_values: Array) -> Array:
        keys, values = state.histories[self.key_slot], state.histories[self.value_slot]
        self.kernels.write(keys, state.length, new_keys)
        self.kernels.write(values, state.length, new_values)
        length = state.length + len(queries)
        return self.kernels.attention(queries, keys, values, length, self.size, self.size**-0.5)


class DeltaMemory(Layer):
    """Keep one matrix per head that maps keys to values, and correct it at each token.

    It forgets, but costs the same at any length. A short convolution comes first.
    """

    def __init__(
        self,
        weights: Weights,
        conv_weight: NDArray[np.float32],
        key_heads: int,
        key_size: int,
        heads: int,
        value_size: int,
    ) -> None:
        super().__init__(weights)
        channels, taps = conv_weight.shape
        self.convolve = self.kernels.convolution(conv_weight)
        self.key_heads, self.key_size, self.heads = key_heads, key_size, heads
        # With these weights an RMS norm gives keys of length 1, and queries of 1 / sqrt(size).
        self.key_scale = self.kernels.array(np.full(key_size, key_size**-0.5, np.float32))
        self.query_scale = self.kernels.array(np.full(key_size, 1 / key_size, np.float32))
        first = weights.layout.add_carry(1, heads, value_size, key_size, float32=True)
        for _ in range(taps - 1):
            weights.layout.add_carry(1, channels)
        self.slots = slice(first, first + taps)  # The memory, then the convolution's tail.
        self._recall = self.kernels.traced(self.recall)

    def __call__(self, state: State, qkv: Array, decay: Array, beta: Array) -> Array:
        state.note_recurrence(self, qkv, decay, beta)
        recalled, *state.carries[self.slots] = self._recall(
            qkv, decay, beta, *state.carries[self.slots]
        )
        return recalled

    def recall(
        self, qkv: Array, decay: Array, beta: Array, memory: Array, *tail: Array
    ) -> tuple[Array, ...]:
        """What each token recalls, and the new memory and tail."""
        kernels, tokens = self.kernels, len(qkv)
        width, eps = self.key_heads * self.key_size, 1e-6 / self.key_size
        qkv, new_tail = self.convolve(qkv, tail)
        queries, keys, values = kernels.split(qkv, (width, 2 * width), axis=1)
        queries, keys = (x.reshape(1, tokens, self.key_heads, -1) for x in (queries, keys))
        recalled, memory = kernels.delta_rule(
            kernels.rms_norm(queries, self.query_scale, eps),
            kernels.rms_norm(keys, self.key_scale, eps),
            values.reshape(1, tokens, self.heads, -1),
            decay[None],
            beta[None],
            memory,
        )
        return recalled, memory, *new_tail
