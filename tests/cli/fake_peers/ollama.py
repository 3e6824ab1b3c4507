"""`ollama serve`, as far as `bench` uses it. It notes how it was started, and each order."""

import json
import os
import signal
import socketserver
from http.server import BaseHTTPRequestHandler
from pathlib import Path

FAULT = os.environ.get("PEER_FAULT")


def note(**facts):
    with Path(os.environ["PEER_NOTES"]).open("a") as notes:
        print(json.dumps(facts), file=notes)


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(version="0.0")

    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note(**order)
        if FAULT == "hang":
            signal.pause()
        if FAULT == "refuse":
            self.answer(error="unknown\narchitecture")
            return
        counts = {"prompt_eval_count": 100, "eval_count": order["options"]["num_predict"]}
        self.answer(done=True, prompt_eval_duration=10**9, eval_duration=2 * 10**9, **counts)

    def answer(self, **reply):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


store = Path(os.environ["OLLAMA_MODELS"])
(layer,) = json.loads(next(store.glob("manifests/*/*/*/*")).read_text())["layers"]
file = (store / "blobs" / layer["digest"].replace(":", "-")).readlink()
note(pid=os.getpid(), store=str(store), file=str(file), no_cloud=os.environ["OLLAMA_NO_CLOUD"])
if FAULT == "crash":
    raise RuntimeError("broken")
host, port = os.environ["OLLAMA_HOST"].split(":")
socketserver.TCPServer((host, int(port)), Routes).serve_forever()
