"""What a kernel set provides. Models call this and never ask which device they are on.

Activations have no batch axis: the tokens of all sequences are packed along the first one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.tensor import Tensor

# An MLX array or a NumPy array, whichever the kernel set makes.
Array: TypeAlias = Any


class Linear(Protocol):
    """One or more matrices that read the same input, with their outputs side by side."""

    def __call__(self, x: Array) -> Array:
        """[tokens, inputs] -> [tokens, outputs]"""

    def rows(self, indices: Array) -> Array:
        """Rows of the matrix, decoded: the embedding of each token."""


class Experts(Protocol):
    """A stack of matrices of one shape."""

    def __call__(self, x: Array, chosen: Array) -> Array:
        """[tokens, 1 or k, inputs] through the matrices `chosen` [tokens, k], and no others."""

    def each(self, x: Array) -> Array:
        """[tokens, matrices, inputs], each slice through its own matrix."""


class Kernels(ABC):
    xp: ModuleType  # `numpy` or `mlx.core`, for the plain array functions that they share.
    dtype: Any  # Of activations and history.
    itemsize: int
    queues_work: bool  # Does an operation return before its result has been computed?
    prefill_chunk: int  # Enough tokens to keep the device busy, yet a short step.

    # Weights

    @abstractmethod
    def array(self, values: NDArray[np.float32], dtype: Any = None) -> Array:
        """A small tensor on the device, in the activations' type unless another is given."""

    @abstractmethod
    def linear(self, parts: Sequence[Tensor]) -> Linear: ...

    @abstractmethod
    def experts(self, matrices: Sequence[Tensor]) -> Experts: ...

    # Mathematics

    @abstractmethod
    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        """Normalise the last axis."""

    @abstractmethod
    def sigmoid(self, x: Array) -> Array: ...

    @abstractmethod
    def swiglu(self, gate: Array, up: Array) -> Array:
        """silu(gate) * up"""

    @abstractmethod
    def rotation(self, positions: Array, wavelengths: Array) -> Any:
        """Whatever `rope` needs to turn pair i by `position / wavelengths[i]` radians."""

    @abstractmethod
    def rope(self, x: Array, rotation: Any) -> Array:
        """Rotate the leading dimensions of [tokens, heads, size], pairing their two halves."""

    @abstractmethod
    def attention(
        self, queries: Array, keys: Array, values: Array, length: int, value_size: int, scale: float
    ) -> Array:
        """Causal attention of the last tokens [tokens, heads, size] of a history of `length`.

        Only the first `value_size` of each value count, so that values can be part of the keys.
        """

    @abstractmethod
    def keeps_scores(self, head_size: int) -> bool:
        """May `attention` hold a whole [heads, tokens, length] matrix?"""

    @abstractmethod
    def convolve(self, x: Array, tail: Array, weight: Array) -> tuple[Array, Array]:
        """SiLU of a causal convolution per channel, and the new tail.

        `x` is [tokens, channels], `weight` [taps, channels], and `tail` the taps - 1 inputs before.
        """

    @abstractmethod
    def decay(self, x: Array, bias: Array, rate: Array) -> Array:
        """exp(rate * softplus(x + bias)), in float32."""

    @abstractmethod
    def delta_rule(
        self, queries: Array, keys: Array, values: Array, decay: Array, beta: Array, memory: Array
    ) -> tuple[Array, Array]:
        """The outputs and the new memory. `memory` itself is left as it was.

        For each token and value head, with `decay` per head or per key channel:

            memory = memory * decay
            memory = memory + beta * outer(value - memory @ key, key)
            output = memory @ query
        """

    # Images

    @abstractmethod
    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array:
        """Centre and normalise each row of [tokens, width]."""

    @abstractmethod
    def gelu(self, x: Array, approximate: bool = False) -> Array:
        """With `approximate`, the form with tanh."""

    @abstractmethod
    def axial_rotation(self, positions: NDArray[np.int64], wavelengths: Array) -> Any:
        """As `rotation`, but each pair has a position of its own: [tokens, pairs]."""

    @abstractmethod
    def full_attention(self, queries: Array, keys: Array, values: Array, scale: float) -> Array:
        """Attention of [tokens, heads, size] to the whole of two histories, with no mask."""

    # History

    @abstractmethod
    def history(self, heads: int, capacity: int, size: int, source: Array, length: int) -> Array:
        """A new buffer for `capacity` tokens that starts with `length` tokens of `source`."""

    @abstractmethod
    def write(self, history: Array, position: int, rows: Array) -> None:
        """Store [tokens, heads, size] in place."""

    # Running

    def submit(self, *arrays: Any) -> None:  # noqa: B027
        """Start computing the arrays, and return."""

    def wait(self, *arrays: Any) -> None:  # noqa: B027
        """Return once the arrays are computed."""

    def keep_resident(self, nbytes: int) -> None:  # noqa: B027
        """Ask the system not to page out up to this much."""

    def limit_buffer_cache(self, nbytes: int) -> None:  # noqa: B027
        """Release the freed buffers that were kept for reuse, and keep at most this much."""
