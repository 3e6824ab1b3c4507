"""Ollama as a side: a server of our own, with a store of our own that links to the model's file."""

import hashlib
import http.client
import json
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mlx_runner.checkpoints import ollama as layout
from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.checkpoints.gguf import GgufCheckpoint
from mlx_runner.cli.bench import child
from mlx_runner.cli.bench.child import Child, Unmeasurable
from mlx_runner.cli.bench.sides import Timing

LOOPBACK, MODEL = "127.0.0.1", "bench"
SPARE_CONTEXT = 256  # It may split a text into more tokens than we do, and would cut it silently.


class Ollama:
    def __init__(self, server: Child, port: int, options: dict[str, int]) -> None:
        self._server, self._port, self._options = server, port, options
        self.name = f"Ollama {self._ask('GET', 'version').get('version')}"

    def time(self, prompt: str, max_tokens: int) -> Timing:
        """By its own clocks, which leave out its HTTP server."""
        greedy = {"temperature": 0, "repeat_penalty": 1, "num_predict": max_tokens}
        order = {"model": MODEL, "prompt": prompt, "raw": True, "stream": False, "keep_alive": -1}
        reply = self._ask("POST", "generate", order | {"options": self._options | greedy})
        if not reply.get("done"):  # It drops a reply that repeats one token.
            return Timing(0, 0, 0, 0)
        return Timing(
            reply.get("prompt_eval_count", 0),
            reply.get("prompt_eval_duration", 0) / 1e9,
            reply.get("eval_count", 0),
            reply.get("eval_duration", 0) / 1e9,
        )

    def _ask(self, method: str, route: str, body: Any = None) -> dict[str, Any]:
        self._server.wait_for_port(self._port)
        # Unlike urllib, this follows neither a proxy setting nor a redirection.
        connection = http.client.HTTPConnection(LOOPBACK, self._port, child.PATIENCE_SECONDS)
        try:
            with closing(connection):
                connection.request(method, f"/api/{route}", body and json.dumps(body))
                reply = dict(json.loads(connection.getresponse().read().decode(errors="replace")))
        except TimeoutError:
            raise self._server.silence() from None
        except (OSError, http.client.HTTPException, ValueError, TypeError) as error:
            raise Unmeasurable(f"Ollama's answer could not be read: {error}.") from None
        if "error" in reply:
            raise Unmeasurable(f"Ollama refused: {' '.join(str(reply['error']).split())[:300]}")
        return reply


@contextmanager
def start_ollama(checkpoint: Checkpoint, threads: int | None, context: int) -> Iterator[Ollama]:
    """With `threads` it keeps to the CPU."""
    if not (program := shutil.which("ollama")):
        raise Unmeasurable("There is no ollama on the PATH.")
    if not isinstance(checkpoint, GgufCheckpoint):
        raise Unmeasurable("It runs GGUF files, and this model is not one.")
    if any(place.path != checkpoint.path for place in checkpoint.placed.values()):
        raise Unmeasurable("This model is split into several files.")
    options = {"num_ctx": context + SPARE_CONTEXT}
    options |= {"num_gpu": 0, "num_thread": threads} if threads else {}
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        _write_store(Path(home, "models"), checkpoint.path)
        environment = {
            "HOME": home,
            "OLLAMA_HOST": f"{LOOPBACK}:{port}",
            "OLLAMA_MODELS": f"{home}/models",
            "OLLAMA_NO_CLOUD": "1",
        }
        with Child("Ollama", [str(Path(program).absolute()), "serve"], environment) as server:
            yield Ollama(server, port, options)


def _write_store(store: Path, gguf: Path) -> None:
    """`ollama create` would copy the file, and might rewrite it on the way."""
    manifest = store / "manifests" / layout.HOST / layout.NAMESPACE / MODEL / layout.TAG
    manifest.parent.mkdir(parents=True)
    (store / "blobs").mkdir()

    def blob(content: bytes) -> Path:
        return store / "blobs" / f"sha256-{hashlib.sha256(content).hexdigest()}"

    def entry(kind: str, path: Path) -> dict[str, Any]:
        digest = path.name.replace("-", ":")
        return {"mediaType": kind, "digest": digest, "size": path.stat().st_size}

    settings = b'{"model_format": "gguf"}'
    config, weights = blob(settings), blob(b"weights")  # A digest is checked only in a download.
    config.write_bytes(settings)
    weights.symlink_to(gguf)
    contents = {
        "schemaVersion": 2,
        "config": entry("application/vnd.docker.container.image.v1+json", config),
        "layers": [entry(f"{layout.LAYER_PREFIX}model", weights)],
    }
    manifest.write_text(json.dumps(contents))
