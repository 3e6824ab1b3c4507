"""Tiny checkpoints against transformers, and their quantised conversions against mlx-lm."""

import json
import shutil
import subprocess
import sys

import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_runner
from mlx_runner.checkpoints.locate import locate
from mlx_runner.engine.loading import load_model
from mlx_runner.models.state import State
from mlx_runner.protocol import Load
from tests.support import ROOT, TINY, copy_of, expected, in_half_precision

NAMES = sorted(path.name for path in TINY.iterdir() if (path / "expected.npz").exists())

# The median error in log-probability. transformers' own mean error on these checkpoints reaches
# 0.13 and 0.011. The mean gets more room.
HALF_TOLERANCE = {"bfloat16": 0.13, "float16": 0.015}


def errors(folder, device, reference, longest=None):
    """Walk through the reference's positions: by single tokens where they are adjacent."""
    model, *_ = load_model(Load(locate(folder), device, 2048, None))
    xp, state, found = model.kernels.xp, State(model.layout), []
    for position, wanted in zip(reference["positions"], reference["logprobs"], strict=True):
        if longest and position > longest:
            break
        tokens = reference["tokens"][state.length : position + 1]
        state.reserve(position // 256 * 256 + 256)
        logits = model(xp.array(tokens), [(state, len(tokens))], [len(tokens) - 1])
        logits = np.array(logits[0].astype(xp.float32))
        found.append(np.abs(logits - np.logaddexp.reduce(logits) - wanted))
    return np.array(found)


@pytest.mark.parametrize("name", NAMES)
def test_log_probabilities_up_to_a_thousand_tokens(name, device):
    assert errors(TINY / name, device, expected(name)).max() < 1e-3


@pytest.mark.parametrize("dtype", HALF_TOLERANCE)
@pytest.mark.parametrize("name", [n for n in NAMES if n not in ("llama-odd", "qwen-4bit")])
def test_half_precision(name, dtype, device, tmp_path):
    folder = in_half_precision(name, tmp_path, dtype)
    found = errors(folder, device, expected(name), longest=65)
    assert np.median(found) < HALF_TOLERANCE[dtype]
    # Rounding may turn a router's near tie, which changes all that follows. Kimi has one at 31.
    assert (found[:12] if name == "kimi" else found).mean() < 2 * HALF_TOLERANCE[dtype]


@pytest.mark.parametrize("name", ["llama", "qwen-moe-4bit", "kimi"])
def test_through_the_worker(name, device):
    reference = expected(name)
    wanted = dict(zip(reference["positions"] + 1, reference["logprobs"], strict=True))
    with mlx_runner.load(TINY / name, device=device) as model:
        assert model.device == device
        for length in (1, 2, 3, 65, 257):  # Shorter than the convolution, and past a chunk.
            reply = model.complete(
                reference["tokens"][:length], max_tokens=1, logprobs=999
            ).result()
            found = [value for _, value in sorted(reply.logprobs[0].items())]
            np.testing.assert_allclose(found, wanted[length], atol=1e-3)
        reply = model.complete(reference["tokens"][:20], max_tokens=24, temperature=0).result()
    assert reply.tokens == reference["greedy"].tolist()


@pytest.mark.parametrize("name", ["llama-mixed", "qwen-moe-4bit", "kimi-4bit"])
def test_parameters_hold_the_weights_still_quantised(name):
    model, *_ = load_model(Load(locate(TINY / name), "mlx-cpu", 64, None))
    held = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    stored = sum(path.stat().st_size for path in (TINY / name).glob("*.safetensors"))
    assert isinstance(model, mlx.nn.Module)
    assert 0.85 * stored < held < 1.05 * stored


@pytest.mark.parametrize("name", ["qwen", "kimi"])
def test_recurrent_memory_stays_float32(name, tmp_path):
    folder = in_half_precision(name, tmp_path, "bfloat16")
    model, *_ = load_model(Load(locate(folder), "mlx-cpu", 64, None))
    state = State(model.layout)
    state.reserve(8)
    logits = model(model.kernels.xp.array([5, 6]), [(state, 2)], [1])
    assert logits.dtype == mlx.core.bfloat16
    assert {carry.dtype for carry in state.carries if carry.ndim == 4} == {mlx.core.float32}


# Without Metal, MLX compiles its fused operations with the C++ compiler, which is too slow for use.
TRACED = """
import sys
import mlx.core as mx
mx.disable_compile = lambda: None
from tests.models.test_references import TINY, errors, expected
print(errors(TINY / sys.argv[1], "mlx-cpu", expected(sys.argv[1]), longest=17).max())
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("name", ["llama-mixed", "qwen-moe-4bit", "kimi"])
def test_layers_that_are_traced_as_on_the_gpu(name):
    assert float(subprocess.check_output([sys.executable, "-c", TRACED, name], cwd=ROOT)) < 1e-3


def test_the_cpu_set_holds_nothing_in_mlx():
    before = mlx.core.get_active_memory()
    model, *_ = load_model(Load(locate(TINY / "kimi-4bit"), "cpu", 64, None))
    assert not tree_flatten(model.parameters())
    assert mlx.core.get_active_memory() <= before


def test_the_top_level_says_whether_the_head_is_tied(tmp_path):
    text = json.loads((TINY / "qwen-moe" / "config.json").read_text())["text_config"]
    text["tie_word_embeddings"] = True
    folder = copy_of("qwen-moe", tmp_path, text_config=text, tie_word_embeddings=False)
    assert errors(folder, "cpu", expected("qwen-moe"), longest=3).max() < 1e-3
