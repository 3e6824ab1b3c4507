"""The model families, as `mlx.nn` modules that run on either kernel set."""

from collections.abc import Callable

from mlx_runner.checkpoints.config import Config
from mlx_runner.models.decoder import Decoder
from mlx_runner.models.glm_ocr import GlmOcr, GlmOcrTower
from mlx_runner.models.kimi_linear import KimiLinear
from mlx_runner.models.llama import Llama
from mlx_runner.models.qwen3_5 import Qwen35
from mlx_runner.models.qwen3_5_vision import Qwen35Tower
from mlx_runner.models.vision import Tower
from mlx_runner.models.weights import Weights

MODELS: dict[str, Callable[[Config, Weights], Decoder]] = {
    "llama": Llama,
    "qwen3_5": Qwen35,
    "kimi_linear": KimiLinear,
    "glm_ocr": GlmOcr,
}
TOWERS: dict[str, Callable[[Config, Weights], Tower]] = {
    "qwen3_5": Qwen35Tower,
    "glm_ocr": GlmOcrTower,
}
