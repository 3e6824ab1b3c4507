"""Time the same greedy requests through the Python API and through a server of its own.

Usage: python -m benchmarks.server_overhead [MODEL] [--pairs N] [--tokens N]

The two take turns, so that a machine whose speed drifts favours neither.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

import mlx_runner
from mlx_runner.checkpoints.locate import locate
from tests.serving import Server
from tests.support import SMOLLM2

MESSAGES = [{"role": "user", "content": "Tell a long story about a lighthouse."}]
CASES = [
    ("/api/chat", False, 1),
    ("/api/chat", True, 1),
    ("/v1/chat/completions", True, 1),
    ("/v1/chat/completions", True, 8),
]


def through_api(model: mlx_runner.Model, tokens: int, clients: int) -> None:
    streams = [model.chat(MESSAGES, max_tokens=tokens, temperature=0) for _ in range(clients)]
    assert all(stream.result().usage.generated_tokens == tokens for stream in streams)


def through_server(server: Server, path: str, body: dict, clients: int) -> None:
    """On bare sockets, since an HTTP client's own time would be counted as the server's."""
    for connection in [server.send(path, **body) for _ in range(clients)]:
        with connection:
            received = b""
            while b'"incidents"' not in received:
                received += (part := connection.recv(1 << 16))
                assert part, received
        assert b'"length"' in received


def seconds(work: Callable[[], None]) -> float:
    time.sleep(0.05)  # The other worker's threads spin for a moment before they sleep.
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def processor_seconds(server: Server) -> float:
    times = psutil.Process(server.process.pid).cpu_times()
    return times.user + times.system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=32)
    settings = parser.parse_args()
    folder, tokens = locate(settings.model).path, settings.tokens

    with (
        tempfile.TemporaryDirectory() as home,
        Server(Path(home), folder) as server,
        mlx_runner.load(folder) as model,
    ):
        print(f"{settings.model} on {model.device}, {tokens} tokens, {settings.pairs} pairs")
        for path, stream, clients in CASES:
            body = {"model": str(folder), "messages": MESSAGES, "stream": stream}
            body |= {"max_tokens": tokens, "temperature": 0}
            body["options"] = {"num_predict": tokens, "temperature": 0}
            direct = partial(through_api, model, tokens, clients)
            served = partial(through_server, server, path, body, clients)
            direct(), served()
            pairs, used = [], processor_seconds(server)
            for turn in range(settings.pairs):
                times = {work: seconds(work) for work in (direct, served)[:: -1 if turn % 2 else 1]}
                pairs.append((times[direct], times[served]))
            own = (processor_seconds(server) - used) / settings.pairs / clients
            low, middle, high = statistics.quantiles([(b / a - 1) * 100 for a, b in pairs])
            print(
                f"{path}, {'streamed' if stream else 'whole'}, {clients} at once: "
                f"API {statistics.median(a for a, _ in pairs):.3f} s, "
                f"server {middle:+.1f}% (quartiles {low:+.1f}% and {high:+.1f}%), "
                f"its own processor time {own * 1000:.0f} ms a request",
                flush=True,
            )


if __name__ == "__main__":
    main()
