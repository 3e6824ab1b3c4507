"""Checkpoints with random weights, for checks and measurements that need no download."""

from mlx_runner.synthetic.configs import SMALL, qwen3_5
from mlx_runner.synthetic.writing import write_random_model

__all__ = ["SMALL", "qwen3_5", "write_random_model"]
