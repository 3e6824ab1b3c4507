"""The model families, as `mlx.nn` modules that run on either kernel set."""

from collections.abc import Callable

from mlx_runner.checkpoints.config import Config
from mlx_runner.models.decoder import Decoder
from mlx_runner.models.kimi_linear import KimiLinear
from mlx_runner.models.llama import Llama
from mlx_runner.models.qwen3_5 import Qwen35
from mlx_runner.models.weights import Weights

MODELS: dict[str, Callable[[Config, Weights], Decoder]] = {
    "llama": Llama,
    "qwen3_5": Qwen35,
    "kimi_linear": KimiLinear,
}
