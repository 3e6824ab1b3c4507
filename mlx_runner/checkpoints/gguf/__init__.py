"""GGUF files, as llama.cpp and Ollama write them."""

from mlx_runner.checkpoints.gguf.checkpoint import GgufCheckpoint, Modelfile

__all__ = ["GgufCheckpoint", "Modelfile"]
