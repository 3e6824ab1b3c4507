"""Every tensor type against the `gguf` package's own decoding."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

from mlx_runner.checkpoints.blocks import BLOCK_TYPES
from mlx_runner.checkpoints.repacking import affine_bytes
from mlx_runner.checkpoints.tensor import Encoding, Tensor
from mlx_runner.kernels import kernels_for
from tests.gguf_files import Type
from tests.support import ROOT

REGROUPED = {"Q2_K": 6, "Q3_K": 6, "Q6_K": 8}  # MLX has no exact form. The bits that they get.


def random_matrix(kind, rows, width):
    """Any bits at all, but for float16 fields of a likely size and either sign."""
    block, random = BLOCK_TYPES[kind], np.random.default_rng(0)
    stored = random.integers(0, 256, (rows, width // block.weights * block.nbytes), np.uint8)
    fields = stored.view(block.layout)
    for name in {"scale", "bias", "step", "min_step"} & set(block.layout.names):
        fields[name] = random.uniform(0.5, 1, fields.shape) * random.choice([-1, 1], fields.shape)
        fields[name] /= 2**block.bits * (64 if block.weights > 32 else 1)
    tensor = Tensor(Encoding("float16", block.bits, block.weights, kind), (stored,))
    return tensor, gguf.dequantize(stored, Type[kind])


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_decoding(kind, device):
    tensor, wanted = random_matrix(kind, 50, 768)
    np.testing.assert_array_equal(tensor.to_float32(), wanted)
    kernels = kernels_for(device, "float32")
    matrix = kernels.linear([tensor])
    if device == "cpu":
        np.testing.assert_array_equal(matrix.rows(np.arange(50)), wanted)
        return
    arrays = tuple(np.array(matrix[name]) for name in ("weight", "scales", "biases"))
    repacked = Tensor(Encoding(str(arrays[1].dtype), matrix.bits, 32), arrays)
    assert affine_bytes(tensor) == repacked.nbytes
    if kind not in REGROUPED:
        np.testing.assert_array_equal(repacked.to_float32(), wanted)
        return
    assert matrix.bits == REGROUPED[kind]
    errors = np.abs(repacked.to_float32() - wanted).reshape(*arrays[1].shape, 32).max(axis=-1)
    assert (errors <= 0.51 * arrays[1].astype(np.float32) + 1e-3 * np.abs(wanted).max()).all()


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in ("Q8_0", "Q4_K") else pytest.param(kind, marks=pytest.mark.slow)
        for kind in BLOCK_TYPES
    ],
)
def test_products_and_experts(kind, device):
    """The width spans two panels, and the rows do not fill their last block."""
    tensor, weights = random_matrix(kind, 2 * 53, 768)
    kernels = kernels_for(device, "float16")
    matrix, stack = kernels.linear([tensor]), kernels.experts([tensor[:53], tensor[53:]])
    tolerance = 1e-5 if device == "cpu" else 0.03
    for tokens in (1, 70):
        x = np.random.default_rng(tokens).normal(size=(tokens, 768)).astype(np.float16)
        wanted, chosen = x.astype(np.float64) @ weights.T, np.tile([1, 0], (tokens, 1))
        on_device = kernels.array(x.astype(np.float32))
        routed = stack(on_device[:, None], kernels.xp.array(chosen))
        for found in (matrix(on_device), routed[:, ::-1].reshape(tokens, -1)):
            assert found.dtype == kernels.dtype
            assert np.std(np.array(found) - wanted) < tolerance * np.std(wanted)


# Apple's processors have no AVX-512. Decode without it here, and compile for them as well.
AS_ON_A_MAC = """
import llvmlite.binding as llvm
import numpy as np

features = llvm.get_host_cpu_features()
features.update({name: False for name in features if name.startswith("avx512")})
llvm.get_host_cpu_features = lambda: features
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
from mlx_runner.kernels.cpu import compiler
from tests.gguf.test_types import BLOCK_TYPES, kernels_for, random_matrix

def compile_for_both(module, target, real=compiler.compile_module):
    code = real(module, compiler.Target("arm64-apple-darwin", "apple-m1", ""))
    assert code[:8] == bytes.fromhex("cffaedfe0c000001"), "not Mach-O for arm64"
    return real(module, target)

compiler.compile_module = compile_for_both
for kind in BLOCK_TYPES:
    tensor, weights = random_matrix(kind, 9, 512)
    x = np.random.default_rng(0).random((1, 512), np.float32)
    found = kernels_for("cpu", "float32").linear([tensor])(x)
    np.testing.assert_allclose(found, x @ weights.T, atol=1e-3)
"""


@pytest.mark.slow
def test_the_decoders_are_portable(tmp_path):
    environment = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", AS_ON_A_MAC], env=environment, cwd=ROOT, check=True)
