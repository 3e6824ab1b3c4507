"""pull, list, show, rm and quantize, with a stand-in for the Hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from safetensors.numpy import load_file

from mlx_runner import LoadError
from mlx_runner.checkpoints import quantizing
from mlx_runner.checkpoints.installed import installed
from mlx_runner.checkpoints.locate import locate
from mlx_runner.checkpoints.reading import canonical_tensors
from mlx_runner.cli import main
from mlx_runner.engine.loading import load_model
from mlx_runner.protocol import Load
from tests.gguf_files import FIXTURES, converted, write_gguf
from tests.support import TINY

COMMIT = "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, status = self.path.partition("?")[0], 200
        files = self.server.repositories["some/ggufs" if "ggufs" in path else "some/folder"]
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in files.items()
            ]
            headers, body = {}, json.dumps(tree).encode()
        elif path.startswith("/api/"):
            model = {"id": "x/y", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            headers, body = {}, json.dumps(model).encode()
        else:
            name = path.partition("/resolve/")[2].partition("/")[2]
            body = files[name]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
            if self.command == "GET":
                start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
                self.server.fetched.append((name, start))
                status, body = 206 if start else 200, body[start:]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    split = tmp_path / "F32"
    split.mkdir()
    write_gguf(split / "tiny-F32.gguf", *converted(TINY / "llama"), split_max_tensors=20)
    ggufs = {f"F32/{path.name}": path.read_bytes() for path in split.iterdir()}
    for tag, kind in (("Q4_K_M", "Q4_K"), ("Q8_0", "Q8_0")):
        ggufs[f"tiny.{tag}.gguf"] = (FIXTURES / f"wide-{kind}.gguf").read_bytes()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.fetched = []
    server.repositories = {
        "some/ggufs": ggufs | {"mmproj-Q8_0.gguf": b"vision", "config.json": b"{}"},
        "some/folder": {path.name: path.read_bytes() for path in (TINY / "llama").iterdir()},
    }
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    # The library read its environment when it was imported.
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("OLLAMA_MODELS", str(shutil.copytree(FIXTURES / "ollama", tmp_path / "o")))
    yield server
    server.shutdown()
    server.server_close()


def run(*arguments, fails=False, typed=""):
    result = CliRunner().invoke(main, list(map(str, arguments)), typed, catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


def downloads():
    return [model.name for model in installed() if model.origin == "hub"]


def test_a_tag_downloads_only_its_file_and_only_once(hub):
    assert "is now at" in run("pull", "some/ggufs:q8_0")
    assert "is already at" in run("pull", "hf.co/some/ggufs:Q8_0")
    assert hub.fetched == [("tiny.Q8_0.gguf", 0)]
    assert "one of these: F32, Q4_K_M, Q8_0." in run("pull", "some/ggufs:Q9", fails=True)
    assert "takes no tag" in run("pull", "some/folder:Q8_0", fails=True)


def test_without_a_tag_the_usual_file_is_taken(hub):
    assert locate("some/ggufs").path.name == "tiny.Q4_K_M.gguf"


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_broken_download_resumes_and_is_checked(is_sound, hub, tmp_path):
    content = hub.repositories["some/ggufs"]["tiny.Q8_0.gguf"]
    blobs = tmp_path / "hub" / "models--some--ggufs" / "blobs"
    blobs.mkdir(parents=True)
    draft = blobs / f"{hashlib.sha256(content).hexdigest()}.incomplete"
    draft.write_bytes(content[:1000] if is_sound else bytes(1000))
    if not is_sound:
        assert "arrived damaged" in run("pull", "some/ggufs:Q8_0", fails=True)
    assert locate("some/ggufs:Q8_0").path.read_bytes() == content
    assert [start for _, start in hub.fetched] == ([1000] if is_sound else [1000, 0])


def test_list_and_rm(hub, tmp_path):
    names = ["some/folder", "some/ggufs:F32", "some/ggufs:Q8_0"]
    for name in names:
        run("pull", name)
    assert downloads() == names
    listed = {line.split()[0]: line for line in run("list").splitlines()}
    assert "Hub cache" in listed["some/folder"] and "kB" in listed["some/folder"]
    assert "Ollama" in listed["qwen:latest"] and "catalog" in listed["qwen3.5:2b"]

    for typed in ("n\n", ""):
        run("rm", "some/ggufs:F32", typed=typed, fails=True)
    assert downloads() == names
    run("rm", "some/ggufs:F32", typed="y\n")
    assert len(list(tmp_path.glob("hub/models--some--ggufs/blobs/*"))) == 1
    run("rm", "some/folder", "--yes")
    assert downloads() == names[2:]
    assert locate(names[2]).config.family == "llama"


def test_rm_touches_only_the_cache(hub, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    assert "`ollama rm qwen:latest`" in run("rm", "qwen", "--yes", fails=True)
    for name in (tmp_path / "F32", "..", "some/folder", "qwen3.5:2b"):
        assert "Nothing was removed" in run("rm", name, "--yes", fails=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_show_agrees_with_a_real_load(hub, device):
    path = FIXTURES / "wide-Q4_K.gguf"
    shown = run("show", path, "--device", device, "--context", 4096, "--memory-limit", "2MB")
    _, plan, _ = load_model(Load(locate(path), device, 4096, 2_000_000))
    assert f"only up to {plan.longest_sequence:,} tokens" in shown
    assert all(fact in shown for fact in ("Llama, 1 layer", "Q4_K 100%", "8,192 tokens"))
    assert "mlx-runner pull some/folder" in run("show", "some/folder", fails=True)
    assert not hub.fetched


@pytest.mark.parametrize("name", ["llama", "qwen", "qwen-moe", "kimi"])
def test_quantize_keeps_the_weights(name, tmp_path):
    run("quantize", TINY / name, tmp_path / "out", "--bits", 8, "--group-size", 32)
    copy, original = (canonical_tensors(locate(f)) for f in (tmp_path / "out", TINY / name))
    assert copy.keys() == original.keys()
    assert copy["embed_tokens.weight"].encoding == ("float32", 8, 32, "")
    for key, tensor in original.items():
        wanted = tensor.to_float32().ravel()
        step = np.ptp(wanted) / 255
        np.testing.assert_allclose(copy[key].to_float32().ravel(), wanted, atol=step / 1.99)


@pytest.mark.parametrize("name", ["qwen", "qwen-moe", "kimi"])
def test_quantize_names_and_shapes_tensors_as_mlx_lm_does(name, tmp_path):
    theirs = TINY / f"{name}-4bit"
    group_size = json.loads((theirs / "config.json").read_text())["quantization"]["group_size"]
    run("quantize", TINY / name, tmp_path / "out", "--group-size", group_size)

    def shapes(folder):
        # mlx-lm cuts up kv_b_proj at each load, and its routers' groups are always of 64.
        free = ("kv_b_proj", "embed_q", "unembed_out", "gate.scales", "gate.biases")
        stored = load_file(folder / "model.safetensors")
        return {n: v.shape for n, v in stored.items() if not any(part in n for part in free)}

    assert shapes(tmp_path / "out") == shapes(theirs)


def test_quantize_loses_nothing(tmp_path, monkeypatch):
    source, out = shutil.copytree(TINY / "llama", tmp_path / "source"), tmp_path / "out"
    run("quantize", source, out)
    written = (out / "model.safetensors").read_bytes()
    assert "--force" in run("quantize", source, out, "--bits", 8, fails=True)
    assert "holds the original" in run("quantize", source, source, "--force", fails=True)
    assert "not a model's folder" in run(
        "quantize", TINY / "llama", tmp_path, "--force", fails=True
    )
    assert "quantised already" in run("quantize", out, tmp_path / "x", fails=True)
    assert "is a GGUF" in run("quantize", FIXTURES / "wide-Q8_0.gguf", tmp_path / "x", fails=True)

    def fill_the_disk(done, total):
        if done:
            raise OSError(28, "No space left on device")

    with pytest.raises(LoadError, match="No space left"):
        quantizing.quantize(locate(source), out, 8, 64, on_progress=fill_the_disk, overwrite=True)
    assert (out / "model.safetensors").read_bytes() == written
    run("quantize", source, out, "--bits", 8, "--force")
    assert (out / "model.safetensors").read_bytes() != written
    assert sorted(tmp_path.iterdir()) == [out, source]
