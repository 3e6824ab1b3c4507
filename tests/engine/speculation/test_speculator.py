"""How much is drafted and accepted, on scripted models and a simulated clock."""

import math
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer

from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.checkpoints.safetensors import read_tensors
from mlx_runner.checkpoints.tensor import Tensor
from mlx_runner.checkpoints.writing import write_safetensors
from mlx_runner.options import Options
from mlx_runner.protocol import Drafted, Generate, Stepping
from mlx_runner.text.prompt import Prompt
from mlx_runner.watchdog.settings import Watchdog
from tests.harness import Harness, Simulated, loaded_with_drafter
from tests.scripted import chain, scripted_model

WORDS = [f" w{number:03}" for number in range(180)]


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """It says all the words in order. Its head knows the same table, but for every tenth word."""
    folder = scripted_model(tmp_path_factory.mktemp("counter"), chain(*WORDS))
    tensors = read_tensors(Checkpoint.open(folder))
    tensors = {name: Tensor.of(tensor.to_float32()) for name, tensor in tensors.items()}
    embedding = next(t for name, t in tensors.items() if "embed_tokens" in name).to_float32()
    passed_on = embedding.copy()
    passed_on[ids(folder, WORDS[::10])] = embedding[ids(folder, WORDS[:1])]
    head = {"mtp.fc.weight": Tensor.of(np.hstack([passed_on.T, 0 * embedding]))}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = Tensor.of(0 * embedding[0])
    for name, tensor in tensors.items():
        if "layers.1." in name:
            head[f"mtp.layers.0.{name.split('layers.1.')[1]}"] = tensor
    (folder / "model.safetensors").unlink()
    write_safetensors(folder / "model.safetensors", list((tensors | head).items()))
    return folder


def ids(folder, words):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode("".join(words)).ids


def run(folder, prompt, cost, *, head, device="cpu", requests=1, length=160):
    """Returns the speed as a multiple of plain decoding's, and the counts."""
    model, memory, drafter = loaded_with_drafter(folder, device, head)
    speculator = Simulated(drafter, cost)
    options = Options(max_tokens=length, watchdog=Watchdog(thinking_budget=math.inf))
    prompt = Prompt(ids(folder, prompt), stable=0)
    harness = Harness(model, memory, speculator)
    replies = harness.run(*(Generate(id, prompt, options) for id in range(requests)))
    assert list(replies.values()) == [ids(folder, WORDS[1 : 1 + length])] * requests
    return length / speculator.seconds, speculator.counts


def test_text_from_the_prompt_comes_many_tokens_a_step(counter, device):
    speed, counts = run(counter, [*WORDS, WORDS[0]], 0.05, head=False, device=device)
    assert counts["accepted"] == counts["drafted"] > 120
    assert speed > 3.5


def test_new_text_gets_no_drafts_without_a_head(counter):
    assert run(counter, WORDS[:1], 0.05, head=False)[1]["drafted"] == 0


def test_a_head_that_is_mostly_right_pays(counter, device):
    speed, counts = run(counter, WORDS[:1], 0.1, head=True, device=device)
    assert 0.5 < counts["accepted"] / counts["drafted"] < 1
    assert speed > 2.5


@pytest.mark.parametrize("head", [False, True])
def test_it_turns_off_where_checking_costs_more_than_it_saves(counter, head):
    speed, counts = run(counter, [*WORDS, WORDS[0]], 1.25, head=head)
    assert 0 < counts["drafted"] < 20
    assert speed > 0.95


def test_drafts_are_shorter_where_they_cost_more(counter):
    lengths = []
    for cost in (0.02, 0.5):
        counts = run(counter, WORDS[:1], cost, head=True)[1]
        lengths.append(counts["drafted"] / counts["steps"])
    assert lengths[0] > 1.5 * lengths[1] > 0


def test_a_drafter_that_catches_up_shows_progress_after_each_chunk(counter):
    model, memory, drafter = loaded_with_drafter(counter, "cpu", True)
    events, prompt = [], Prompt(ids(counter, WORDS[:50:-1] + WORDS[:1]), stable=0)
    harness = Harness(model, replace(memory, chunk=32), Simulated(drafter, 0, events.append))
    harness.run(Generate(0, prompt, Options(max_tokens=8)))
    assert [type(event) for event in events[:10]] == [Stepping, Drafted] * 5


def test_all_sequences_of_a_batch_get_drafts(counter):
    speed, counts = run(counter, [*WORDS, WORDS[0]], 0.02, head=False, requests=3)
    assert counts["accepted"] > 3 * 120
    assert speed > 2.5
