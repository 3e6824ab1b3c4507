"""In half precision, replies may differ by rounding. A rejected draft must still leave no trace."""

import numpy as np
import pytest

from mlx_runner.checkpoints.locate import locate
from mlx_runner.engine.loading import load_model
from mlx_runner.models.state import State
from mlx_runner.protocol import Load
from tests.support import in_half_precision

PROMPT, ACCEPTED, NEXT = list(range(20, 40)), [50, 51, 52], [53]


@pytest.mark.parametrize("name", ["llama", "qwen", "kimi"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.13), ("float16", 0.015)])
def test_a_rejected_draft_leaves_no_trace(name, dtype, tolerance, device, tmp_path):
    checkpoint = locate(in_half_precision(name, tmp_path, dtype))
    model, *_ = load_model(Load(checkpoint, device, 64, None))
    xp = model.kernels.xp

    def logits_after(rejected):
        state = State(model.layout)
        state.reserve(64)
        model(xp.array(PROMPT), [(state, len(PROMPT))], [])
        state.expect_draft()
        model(xp.array(ACCEPTED + rejected), [(state, len(ACCEPTED + rejected))], [])
        state.end_draft(len(PROMPT + ACCEPTED))
        return np.array(model(xp.array(NEXT), [(state, 1)], [0]).astype(xp.float32))

    found = logits_after([60, 61])
    np.testing.assert_array_equal(found, logits_after([200, 100]))
    assert np.median(np.abs(found - logits_after([]))) < tolerance
