"""What a kernel set provides. Models call this and never ask which device they are on.

Activations have no batch axis: the tokens of all sequences are packed along the first one.
They are [tokens, width], or else *in heads*: [tokens, heads, ..., size], as `Kernels.heads` has it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.tensor import Tensor

# An MLX array or a NumPy array, whichever the kernel set makes.
Array: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])


class Linear(Protocol):
    """One or more matrices that read the same input, with their outputs side by side."""

    def __call__(self, x: Array) -> Array:
        """[tokens, inputs] -> [tokens, outputs]"""

    def rows(self, indices: Array) -> Array:
        """Rows of the matrix, decoded: the embedding of each token."""


class Experts(Protocol):
    """A stack of matrices of one shape."""

    def __call__(self, x: Array, chosen: Array) -> Array:
        """One head of inputs, or k heads, through the matrices `chosen` [tokens, k] alone."""

    def each(self, x: Array) -> Array:
        """Each head through a matrix of its own."""


class Convolution(Protocol):
    def __call__(self, x: Array, tail: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
        """SiLU of a causal convolution of each of [tokens, channels], and the new tail.

        The tail is the taps - 1 inputs before, each [1, channels].
        """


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

    @abstractmethod
    def convolution(self, weight: NDArray[np.float32]) -> Convolution:
        """`weight` is [channels, taps]."""

    # Views

    @abstractmethod
    def heads(self, x: Array, size: int) -> Array:
        """Cut each token's row into heads, in the shape that this set's operations take."""

    @abstractmethod
    def split(self, x: Array, cuts: Sequence[int], axis: int) -> Sequence[Array]:
        """The parts before, between and after the cuts."""

    # Mathematics

    @abstractmethod
    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        """Normalise the last axis."""

    @abstractmethod
    def sigmoid(self, x: Array) -> Array: ...

    @abstractmethod
    def softmax(self, x: Array) -> Array:
        """Over the last axis."""

    @abstractmethod
    def swiglu(self, gate: Array, up: Array) -> Array:
        """silu(gate) * up"""

    @abstractmethod
    def rotation(self, positions: Array, wavelengths: Array) -> Any:
        """Whatever `rope` needs to turn pair i by `position / wavelengths[i]` radians."""

    @abstractmethod
    def rope(self, x: Array, rotation: Any) -> Array:
        """Rotate the leading dimensions of each head, pairing their two halves."""

    @abstractmethod
    def attention(
        self, queries: Array, keys: Array, values: Array, length: int, value_size: int, scale: float
    ) -> Array:
        """Causal attention of the last tokens of a history of `length`, in heads.

        Only the first `value_size` of each value count, so that values can be part of the keys.
        """

    @abstractmethod
    def keeps_scores(self, head_size: int) -> bool:
        """May `attention` hold a whole [heads, tokens, length] matrix?"""

    @abstractmethod
    def decay(self, x: Array, bias: Array, rate: Array) -> Array:
        """exp(rate * softplus(x + bias)), in float32."""

    @abstractmethod
    def delta_rule(
        self, queries: Array, keys: Array, values: Array, decay: Array, beta: Array, memory: Array
    ) -> tuple[Array, Array]:
        """The outputs and the new memory. `memory` itself is left as it was.

        The inputs are [1, tokens, heads, size], and the outputs [tokens, 1, heads, size].
        For each token and value head, with `decay` per head or per key channel, and it and `beta`
        in float32:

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
        """Attention of heads to the whole of two histories, as [tokens, width]."""

    # History

    @abstractmethod
    def history(self, heads: int, capacity: int, size: int, source: Array, length: int) -> Array:
        """A new buffer for `capacity` tokens that starts with `length` tokens of `source`."""

    @abstractmethod
    def write(self, history: Array, position: int, rows: Array) -> None:
        """Store rows that are in heads, in place."""

    # Running

    def traced(self, function: Function) -> Function:
        """A function that touches no state, made cheaper to call. Its first argument is tokens."""
        return function

    def submit(self, *arrays: Any) -> None:  # noqa: B027
        """Start computing the arrays, and return."""

    def wait(self, *arrays: Any) -> None:  # noqa: B027
        """Return once the arrays are computed."""

    def drain(self) -> None:  # noqa: B027
        """Wait for the work that is under way, and drop its error."""

    def keep_resident(self, nbytes: int) -> None:  # noqa: B027
        """Ask the system not to page out up to this much."""

    def limit_buffer_cache(self, nbytes: int) -> None:  # noqa: B027
        """Release the freed buffers that were kept for reuse, and keep at most this much."""
