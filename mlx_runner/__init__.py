"""Run language models on Apple Silicon. Every request ends.

The names in `__all__` are public. Every other module and name is internal.
"""

from mlx_runner.errors import ContextError, Error, GenerationError, LoadError, RequestError
from mlx_runner.loader import load
from mlx_runner.model import Model
from mlx_runner.results import Chunk, Incident, Reply, ToolCall
from mlx_runner.stream import Stream
from mlx_runner.watchdog.loops import Loop, LoopDetector
from mlx_runner.watchdog.settings import Watchdog

__all__ = [
    "Chunk",
    "ContextError",
    "Error",
    "GenerationError",
    "Incident",
    "LoadError",
    "Loop",
    "LoopDetector",
    "Model",
    "Reply",
    "RequestError",
    "Stream",
    "ToolCall",
    "Watchdog",
    "load",
]
