"""Ollama and llama.cpp, as programs on the PATH. Their servers listen on loopback only."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, **options
    ).stdout


def llama_tokenize(path, text):
    command = "llama-tokenize", "-m", path, "--ids", "--stdin", "--no-escape", "--log-disable"
    return json.loads(run(*command, input=text.encode()))


@contextmanager
def _server(command, health, environment=lambda port: {}):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(route, body=None):
        data = body and json.dumps(body).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{route}", data) as response:
            return json.loads(response.read().decode(errors="replace"))

    ask.environment = os.environ | environment(port)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(list(map(str, command(port))), env=ask.environment, **quiet)
    try:
        while True:
            assert process.poll() is None, f"{command(port)} ended"
            try:
                ask(health)
                break
            except OSError:
                time.sleep(0.1)
        yield ask
    finally:
        process.terminate()
        process.wait()


def llama_logprobs(path, prompts):
    """The ten likeliest tokens after each list of ids."""
    flags = (
        "-c 512 -np 1 -t 1 -fa off -ctk f32 -ctv f32 --no-warmup --no-jinja --chat-template chatml"
    )
    with _server(
        lambda port: ["llama-server", "-m", path, "--port", port, *flags.split()], "health"
    ) as ask:
        # The grammar keeps the server from holding back half a character, and its figures with it.
        order = {"n_predict": 1, "n_probs": 10, "cache_prompt": False, "grammar": 'root ::= "a"'}
        replies = [ask("completion", order | {"prompt": prompt}) for prompt in prompts]
    tops = [reply["completion_probabilities"][0]["top_logprobs"] for reply in replies]
    return [{entry["id"]: round(entry["logprob"], 4) for entry in top} for top in tops]


@contextmanager
def ollama(store):
    with tempfile.TemporaryDirectory() as home:
        settings = {"OLLAMA_MODELS": str(store), "OLLAMA_NO_CLOUD": "1", "HOME": home}

        def environment(port):
            return settings | {"OLLAMA_HOST": f"127.0.0.1:{port}"}

        with _server(lambda port: ["ollama", "serve"], "api/version", environment) as ask:

            def create(name, modelfile, *flags):
                Path(home, "Modelfile").write_text(modelfile)
                run(
                    "ollama",
                    "create",
                    name,
                    "-f",
                    Path(home, "Modelfile"),
                    *flags,
                    env=ask.environment,
                )

            def greedy(name, prompt, tokens):
                options = {
                    "temperature": 0,
                    "repeat_penalty": 1,
                    "num_predict": tokens,
                    "num_ctx": 512,
                    "num_thread": 1,
                }
                order = {"model": name, "prompt": prompt, "raw": True, "stream": False}
                return ask("api/generate", order | {"options": options, "logprobs": True})

            ask.create, ask.greedy = create, greedy
            yield ask
