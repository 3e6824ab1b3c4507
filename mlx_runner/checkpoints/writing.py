"""Writing a safetensors file one tensor at a time, so that a model need not fit in memory."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from mlx_runner.checkpoints.safetensors import NUMPY_TYPES
from mlx_runner.checkpoints.tensor import Tensor

TYPE_NAMES = {np.dtype(numpy_type): name for name, numpy_type in NUMPY_TYPES.items()}
ALIGNMENT = 64


def write_safetensors(path: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "mlx"}}
    # The header comes first in the file, but is known only at the end.
    with tempfile.TemporaryFile(dir=path.parent) as data:
        for name, tensor in tensors:
            module = name.removesuffix(".weight")
            names = name, f"{module}.scales", f"{module}.biases"
            for part, array in zip(names, tensor.arrays, strict=False):
                start = data.tell()
                data.write(np.ascontiguousarray(array).data)
                header[part] = {
                    "dtype": TYPE_NAMES[array.dtype],
                    "shape": array.shape,
                    "data_offsets": [start, data.tell()],
                }
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % ALIGNMENT)
        data.seek(0)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            shutil.copyfileobj(data, file, 1 << 22)
