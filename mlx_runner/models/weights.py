"""How a layer asks for its tensors: by name and shape, so that a wrong one stops the load."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.tensor import Tensor
from mlx_runner.errors import LoadError
from mlx_runner.kernels import Experts, Kernels
from mlx_runner.models.state import Layout


@dataclass(frozen=True)
class Weights:
    """The tensors below one prefix. `weights / "mlp"` goes a level down."""

    tensors: Mapping[str, Tensor]
    layout: Layout
    on_take: Callable[[str], None] = lambda name: None
    prefix: str = ""

    @property
    def kernels(self) -> Kernels:
        return self.layout.kernels

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._take(name, shape, lambda found: found == shape)

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A small tensor, decoded. Layouts differ in axes of length one, so those are free."""

        def fits(found: Sequence[int]) -> bool:
            return [n for n in found if n != 1] == [n for n in shape if n != 1]

        return self._take(name, shape, fits).to_float32().reshape(shape)

    def experts(self, name: str, count: int, outputs: int, inputs: int) -> Experts:
        matrices = [self.tensor(f"{e}.{name}.weight", outputs, inputs) for e in range(count)]
        if len({matrix.encoding for matrix in matrices}) > 1:
            raise LoadError(f"The experts {self.prefix}*.{name} are stored in different types.")
        return self.kernels.experts(matrices)

    def _take(
        self, name: str, shape: Sequence[int], fits: Callable[[tuple[int, ...]], bool]
    ) -> Tensor:
        name = self.prefix + name
        if name not in self.tensors:
            raise LoadError(f"The checkpoint has no tensor {name}.")
        tensor = self.tensors[name]
        if not fits(tensor.shape) or not math.prod(shape):
            raise LoadError(
                f"The tensor {name} has the shape {list(tensor.shape)}, "
                f"but the config calls for {list(shape)}."
            )
        self.on_take(name)
        return tensor.in_order()
