import shutil

import pytest
from huggingface_hub import constants

from tests.gguf_files import FIXTURES


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A copy of the store that `ollama create` wrote."""
    copy = shutil.copytree(FIXTURES / "ollama", tmp_path / "ollama")
    monkeypatch.setenv("OLLAMA_MODELS", str(copy))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # A name that is not found stays here.
    return copy
