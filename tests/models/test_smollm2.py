"""The real SmolLM2-135M against transformers in float32."""

import json

import pytest

import mlx_runner
from tests.support import DEVICES, REFERENCE, SMOLLM2

CHATS = json.loads((REFERENCE / "smollm2.json").read_text("utf-8"))


def before_a_near_tie(chat, margin):
    ties = [step for step, lead in enumerate(chat["margins"]) if lead < margin]
    return chat["greedy_ids"][: min(ties, default=None)]


def test_prompts_and_greedy_replies():
    with mlx_runner.load(SMOLLM2, device="cpu") as model:
        streams = [model.chat(chat["messages"], temperature=0, max_tokens=48) for chat in CHATS]
        for chat, stream in zip(CHATS, streams, strict=True):
            reply, wanted = stream.result(), before_a_near_tie(chat, 0.001)
            assert model._prompter.chat(chat["messages"], None).tokens == chat["prompt_ids"]
            assert model.count_tokens(chat["messages"]) == len(chat["prompt_ids"])
            assert reply.tokens == wanted
            assert reply.text == model.detokenize(wanted).removesuffix("<|im_end|>")


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_short_reply_in_bfloat16_on_the_mlx_set(device):
    chat = max(CHATS, key=lambda chat: len(before_a_near_tie(chat, 0.5)) / len(chat["prompt_ids"]))
    wanted = before_a_near_tie(chat, 0.5)[:8]
    assert len(wanted) >= 4
    with mlx_runner.load(SMOLLM2, device=device) as model:
        reply = model.chat(chat["messages"], temperature=0, max_tokens=len(wanted)).result()
    assert (reply.tokens, reply.incidents) == (wanted, [])
