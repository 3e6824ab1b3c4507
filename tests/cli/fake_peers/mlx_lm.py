"""mlx-lm, as far as `bench` uses it. A token is a character. It notes each prompt."""

import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

__version__ = "0.0"
FAULT = os.environ.get("PEER_FAULT")


def note(**facts):
    with Path(os.environ["PEER_NOTES"]).open("a") as notes:
        print(json.dumps(facts), file=notes)


def load(folder):
    note(pid=os.getpid())
    print("Chatter, which is no answer.")
    if FAULT == "crash":
        raise RuntimeError("broken")
    return None, SimpleNamespace(encode=list)


def stream_generate(model, tokenizer, prompt, max_tokens):
    note(prompt=prompt)
    if FAULT == "hang":
        signal.pause()
    for _ in range(max_tokens):
        time.sleep(0.001)
        yield SimpleNamespace(prompt_tps=8)


if __name__ == "__main__":
    print("==========\nBecause")
