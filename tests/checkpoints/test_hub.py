"""Downloads, against a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mlx_runner.checkpoints.catalog import cards, default_model
from mlx_runner.options import checked
from tests.support import TINY

COMMIT = "a" * 40
FILES = {path.name: path.read_bytes() for path in (TINY / "llama").iterdir()}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.answer(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self, path):
        if "/missing" in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                for n, c in FILES.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in FILES]
            return 200, {}, json.dumps({"id": "x/y", "sha": COMMIT, "siblings": siblings}).encode()
        if "/gated" in path:
            return 401, {"X-Error-Code": "GatedRepo"}, b"{}"
        content = FILES[path.rpartition("/")[2]]
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}, content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
    }

    def run(name):
        command = [
            sys.executable,
            "-m",
            "mlx_runner",
            "run",
            name,
            "Hi",
            "--max-tokens=3",
            "--json",
        ]
        return subprocess.run(command, env=environment, input="", capture_output=True, text=True)

    def go_offline():
        server.shutdown()
        server.server_close()

    run.go_offline = go_offline
    yield run
    go_offline()


def test_a_downloaded_model_loads_with_no_network(hub, tmp_path):
    online = hub("test/tiny")
    assert "Downloading test/tiny" in online.stderr
    assert not list(tmp_path.rglob("expected.npz")), "it fetched a file that it does not need"
    hub.go_offline()
    offline = hub("test/tiny")
    assert (online.returncode, offline.returncode, offline.stderr) == (0, 0, "")
    assert json.loads(offline.stdout)["tokens"]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("test/gated", "test/gated is gated"),
        ("test/missing", "neither a folder here nor a repository"),
        ("test/offline", "Check the network"),
    ],
)
def test_a_failed_download_says_why(hub, name, complaint):
    if "offline" in name:
        hub.go_offline()
    result = hub(name)
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_the_catalog_is_sound():
    assert {default_model(), "llama3.2:1b", "qwen3.5:2b", "kimi-linear:48b"} <= set(cards())
    for card in cards().values():
        for settings in (card.sampling, card.thinking):
            assert checked(settings, chat=False) == settings
        assert bool(card.thinking) == card.name.startswith("qwen3.5")
