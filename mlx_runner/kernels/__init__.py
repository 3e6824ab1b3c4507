"""A few coarse operations, written twice: as MLX's fused ones, and tuned for the CPU."""

from collections.abc import Callable

from mlx_runner.checkpoints.repacking import affine_bytes
from mlx_runner.checkpoints.tensor import Tensor
from mlx_runner.kernels.interface import Array, Experts, Kernels, Linear

__all__ = ["Array", "Experts", "Kernels", "Linear", "kernels_for", "weight_bytes"]


def kernels_for(device: str, dtype: str, on_compile: Callable[[], None] = lambda: None) -> Kernels:
    """The kernel set of a device. The other set is never imported, which shortens the start."""
    if device == "cpu":
        from mlx_runner.kernels.cpu import CpuKernels

        return CpuKernels(on_compile)
    from mlx_runner.kernels.mlx_ops import MlxKernels

    return MlxKernels(device, dtype)


def weight_bytes(tensor: Tensor, device: str) -> int:
    """What a tensor takes in the form that the device's kernels keep it in."""
    if device == "cpu":
        from mlx_runner.kernels.cpu.tables import table_bytes

        return table_bytes(tensor)
    return affine_bytes(tensor)
