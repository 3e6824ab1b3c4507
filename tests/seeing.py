"""The tiny checkpoints that see, and what transformers makes of the same chats."""

import json

import numpy as np

from tests.support import REFERENCE, TINY

NAMES = ["glm-ocr", "qwen-vision"]
VISION = REFERENCE / "vision"
IMAGES = VISION / "images"
CHATS = json.loads((VISION / "chats.json").read_text())
TOLERANCE = 2e-3
GREEDY = {"temperature": 0, "presence_penalty": 0, "max_tokens": 8, "logprobs": 999}


def image(source):
    return {"type": "image", "image": source}


def question(*sources, text="Text Recognition:"):
    return [{"role": "user", "content": [*map(image, sources), {"type": "text", "text": text}]}]


def chat(case):
    def placed(content):
        if isinstance(content, str):
            return content
        return [image(IMAGES / part["image"]) if "image" in part else part for part in content]

    return [message | {"content": placed(message["content"])} for message in CHATS[case]]


def seen(name, case):
    """The prompt's ids, and the log-probabilities at each step of the greedy reply."""
    arrays = np.load(TINY / name / "seen.npz")
    return arrays[f"{case}.prompt"].tolist(), arrays[f"{case}.logprobs"]


def logprobs_of(reply):
    return np.array([[value for _, value in sorted(step.items())] for step in reply.logprobs])


def assert_as_in_transformers(reply, name, case, tolerance=TOLERANCE):
    prompt, wanted = seen(name, case)
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.tokens == wanted.argmax(axis=1).tolist()
    np.testing.assert_allclose(logprobs_of(reply), wanted, atol=tolerance)
