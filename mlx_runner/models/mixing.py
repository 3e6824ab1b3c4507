"""The two ways in which a token learns of those before it. Only these layers touch state."""

import numpy as np
from numpy.typing import NDArray

from mlx_runner.kernels import Array
from mlx_runner.models.layers import Layer
from mlx_runner.models.state import Batch, State
from mlx_runner.models.weights import Weights


class CausalAttention(Layer):
    """Look up every earlier token. It is exact, and its history grows with the sequence."""

    def __init__(self, weights: Weights, heads: int, kv_heads: int, size: int) -> None:
        super().__init__(weights)
        self.size = size
        self.key_slot = weights.layout.add_history(kv_heads, size)
        self.value_slot = weights.layout.add_history(kv_heads, size)
        weights.layout.add_attention(heads, size)

    def __call__(self, queries: Array, keys: Array, values: Array, batch: Batch) -> Array:
        return batch.per_sequence(self._attend, queries, keys, values)

    def _attend(self, state: State, queries: Array, new_keys: Array, new_values: Array) -> Array:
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
        self.conv_weight = self.kernels.array(conv_weight.T)
        self.key_heads, self.key_size, self.heads = key_heads, key_size, heads
        # With these weights an RMS norm gives keys of length 1, and queries of 1 / sqrt(size).
        self.key_scale = self.kernels.array(np.full(key_size, key_size**-0.5, np.float32))
        self.query_scale = self.kernels.array(np.full(key_size, 1 / key_size, np.float32))
        self.tail_slot = weights.layout.add_carry(taps - 1, channels)
        self.memory_slot = weights.layout.add_carry(heads, value_size, key_size, float32=True)

    def __call__(self, qkv: Array, decay: Array, beta: Array, batch: Batch) -> Array:
        """[tokens, queries + keys + values] -> [tokens, heads, value size]"""
        return batch.per_sequence(self._recall, qkv, decay, beta)

    def _recall(self, state: State, qkv: Array, decay: Array, beta: Array) -> Array:
        kernels, carries = self.kernels, state.carries
        state.note_recurrence(self._recall, qkv, decay, beta)
        qkv, carries[self.tail_slot] = kernels.convolve(
            qkv, carries[self.tail_slot], self.conv_weight
        )
        tokens, width, eps = len(qkv), self.key_heads * self.key_size, 1e-6 / self.key_size
        queries = qkv[:, :width].reshape(tokens, self.key_heads, -1)
        keys = qkv[:, width : 2 * width].reshape(tokens, self.key_heads, -1)
        values = qkv[:, 2 * width :].reshape(tokens, self.heads, -1)
        queries = kernels.rms_norm(queries, self.query_scale, eps)
        keys = kernels.rms_norm(keys, self.key_scale, eps)
        recalled, carries[self.memory_slot] = kernels.delta_rule(
            queries, keys, values, decay, beta, carries[self.memory_slot]
        )
        return recalled
