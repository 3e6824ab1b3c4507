"""Ollama's routes that tell of the server and its models, and load nothing."""

import hashlib
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata

from anyio import to_thread
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from mlx_runner import LoadError
from mlx_runner.server.description import describe
from mlx_runner.server.ollama.bodies import ShowBody
from mlx_runner.server.service import Service
from mlx_runner.server.shelf import Entry
from mlx_runner.server.wire import Failure, Json, json_response

OLLAMA_VERSION = "0.24.0"  # Whose protocol this is. Clients choose their features by it.


async def greeting(request: Request) -> Response:
    return PlainTextResponse("Ollama is running")  # Clients look for these very words.


async def version(request: Request) -> Response:
    own = {"version": metadata.version("mlx-runner")}
    return json_response({"version": OLLAMA_VERSION, "mlx_runner": own})


async def tags(request: Request) -> Response:
    models = []
    for entry in await Service.of(request).shelf.entries():
        with suppress(LoadError):  # One damaged model must not hide the others.
            models.append(await _summary(entry) | {"modified_at": entry.modified.isoformat()})
    return json_response({"models": models})


async def ps(request: Request) -> Response:
    models = []
    for resident in Service.of(request).pool.loaded:
        model = resident.model.result()
        stay = {
            "expires_at": datetime.fromtimestamp(resident.expires, UTC).isoformat(),
            "size_vram": resident.weight_bytes if model.device == "gpu" else 0,
            "context_length": model.context,
        }
        models.append(await _summary(resident.entry) | stay)
    return json_response({"models": models})


async def show(request: Request) -> Response:
    body = await ShowBody.read(request)
    entry = await Service.of(request).find(body.model or body.name)
    model = await to_thread.run_sync(describe, entry)
    return json_response(
        {
            "modelfile": "",
            "parameters": "",
            "template": model.template,
            "details": (await _summary(entry))["details"],
            "model_info": {
                "general.architecture": model.family,
                "general.parameter_count": model.parameters,
                f"{model.family}.context_length": model.context,
                f"{model.family}.embedding_length": model.width,
            },
            "capabilities": ["completion", *sorted(model.capabilities)],
            "modified_at": entry.modified.isoformat(),
        }
    )


async def pull(request: Request) -> Response:
    """`ollama run` asks for this when a model is unknown, and shows the answer to its user."""
    raise Failure(404, "This server downloads nothing. Install the model with `mlx-runner pull`.")


async def _summary(entry: Entry) -> Json:
    model = await to_thread.run_sync(describe, entry)
    name = entry.name if ":" in entry.name else f"{entry.name}:latest"
    count = model.parameters
    return {
        "name": name,
        "model": name,
        "size": model.weight_bytes,
        # Clients need only that it changes with the model. To hash the weights would take minutes.
        "digest": hashlib.sha256(repr(entry).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "safetensors" if entry.path.is_dir() else "gguf",
            "family": model.family,
            "families": [model.family],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": model.quantization,
        },
    }
