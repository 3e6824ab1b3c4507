"""Write expected.npz beside each checkpoint, or beside those named on the command line."""

import sys
import zlib

import numpy as np
from common import CHECKPOINTS, FLOAT32, QUANTISED, added_tokens
from peers import MlxLm, Transformers

LENGTH, PROMPT, REPLY = 1008, 20, 24
POSITIONS = np.r_[0:9, 15:18, 31:34, 63:66, 127:129, 255:258, 511:514, 999:1008]
ROUTER_MARGIN = 1e-4
GREEDY_MARGIN = 0.02


def clean_reply(peer, prompt, ordinary):
    """The greedy reply, or None if it is repetitive or has an added token or a near tie."""
    tokens = list(prompt)
    for _ in range(REPLY):
        logprobs, routing = peer.run(tokens)
        second, best = np.argsort(logprobs[-1])[-2:]
        margin = logprobs[-1, best] - logprobs[-1, second]
        if best not in ordinary or margin < GREEDY_MARGIN or routing.min() <= ROUTER_MARGIN:
            return None
        tokens.append(best)
    reply = tokens[PROMPT:]
    return reply if len(set(reply)) >= REPLY // 2 else None


def write_expected(name):
    peer = MlxLm(name) if name in QUANTISED else Transformers(name)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    ordinary = np.setdiff1d(np.arange(peer.vocabulary), list(added_tokens(name).values()))

    greedy = None
    while greedy is None:
        tokens = rng.choice(ordinary, LENGTH)
        greedy = clean_reply(peer, tokens[:PROMPT], ordinary)

    # Redraw the first token that brings a router near a tie, until none is left.
    while True:
        logprobs, routing = peer.run(tokens)
        ties = np.flatnonzero(routing <= ROUTER_MARGIN)
        if not ties.size:
            break
        assert ties[0] >= PROMPT
        tokens[ties[0]] = rng.choice(ordinary)

    np.savez(
        CHECKPOINTS / name / "expected.npz",
        tokens=tokens.astype(np.int32),
        positions=POSITIONS.astype(np.int32),
        logprobs=logprobs[POSITIONS],
        greedy=np.array(greedy, dtype=np.int32),
    )
    spread = logprobs.std(axis=1).mean()
    print(f"{name}: spread {spread:.1f} nats, router margin {routing.min():.1e}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*FLOAT32, *QUANTISED]:
        write_expected(name)
