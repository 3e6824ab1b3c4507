import pytest

import mlx_runner
from tests.seeing import NAMES
from tests.support import in_half_precision


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Each checkpoint in float32, so that the MLX set computes in that too."""
    scratch = tmp_path_factory.mktemp("float32")
    return {name: in_half_precision(name, scratch, "float32") for name in NAMES}


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(folders, name, device):
    with mlx_runner.load(folders[name], device=device) as model:
        yield model
