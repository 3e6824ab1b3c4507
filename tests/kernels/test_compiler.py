"""The CPU kernels' cache, and their portability."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, TINY

COUNT_COMPILATIONS = """
import numpy as np
from mlx_runner.kernels import kernels_for

compilations = []
kernels = kernels_for("cpu", "float32", on_compile=lambda: compilations.append(1))
assert kernels.sigmoid(np.zeros((2, 3), np.float32)).tolist() == [[0.5] * 3] * 2
print(len(compilations))
"""

# Other processors get smaller register tiles. Run those here, and compile them for Apple's too.
AS_ON_A_MAC = """
import sys
import llvmlite.binding as llvm
import numpy as np
from mlx_runner.checkpoints.locate import locate

def no_avx512(real=llvm.get_host_cpu_features):
    features = real()
    features.update({name: False for name in features if name.startswith("avx512")})
    return features

llvm.get_host_cpu_features = no_avx512
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
from mlx_runner.engine.loading import load_model
from mlx_runner.kernels.cpu import compiler
from mlx_runner.models.state import State
from mlx_runner.protocol import Load

def compile_for_both(module, target, real=compiler.compile_module):
    code = real(module, compiler.Target("arm64-apple-darwin", "apple-m1", ""))
    assert code[:8] == bytes.fromhex("cffaedfe0c000001"), "not Mach-O for arm64"
    print("compiled")
    return real(module, target)

compiler.compile_module = compile_for_both
assert not compiler.HOST.wide_registers
model, *_ = load_model(Load(locate(sys.argv[1]), "cpu", 2048, None))
expected, state = np.load(sys.argv[1] + "/expected.npz"), State(model.layout)
state.reserve(1024)
for position, wanted in zip(expected["positions"], expected["logprobs"]):
    tokens = expected["tokens"][state.length : position + 1]
    (logits,) = model(tokens, [(state, len(tokens))], [len(tokens) - 1])
    assert np.abs(logits - np.logaddexp.reduce(logits) - wanted).max() < 1e-3
"""


def run(script, home, *arguments):
    environment = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env=environment, cwd=ROOT, text=True).strip()


def test_kernels_are_compiled_once_and_a_damaged_one_again(tmp_path):
    assert run(COUNT_COMPILATIONS, tmp_path) == "2"
    assert run(COUNT_COMPILATIONS, tmp_path) == "0"
    cached = next(tmp_path.rglob("kernel_*"))
    cached.write_bytes(cached.read_bytes()[:100])
    assert run(COUNT_COMPILATIONS, tmp_path) == "1"


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert run(COUNT_COMPILATIONS, tmp_path / "file") == "2"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-mixed", "llama-odd", "qwen-moe", "kimi-4bit"])
def test_kernels_for_narrow_registers_are_right_and_compile_for_apple_silicon(tmp_path, name):
    assert "compiled" in run(AS_ON_A_MAC, tmp_path, TINY / name)
