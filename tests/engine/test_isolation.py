"""However requests come and go, each gets the tokens that it gets alone."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import mlx.core as mx
import pytest

from mlx_runner.checkpoints.locate import locate
from mlx_runner.engine import memory as memory_module
from mlx_runner.engine import sequence as sequence_module
from mlx_runner.engine.loading import load_model
from mlx_runner.models.state import Batch, State
from mlx_runner.options import Options
from mlx_runner.protocol import Generate, Load, Prefilled, Recovered
from mlx_runner.text.prompt import Prompt
from tests.harness import Harness, Simulated, loaded_with_drafter
from tests.support import TINY, with_head


def loaded(name, device):
    return load_model(Load(locate(TINY / name), device, 1024, None))[:2]


def random_requests(chance, count):
    """Most prompts go on from an earlier one, as a chat's do, or from a part of it."""
    prompts = [[]]
    for id in range(count):
        tokens = chance.choice(prompts)[: chance.choice([8, 26, 26])]
        tokens += chance.choices(range(10, 300), k=chance.randint(1, 14))
        prompts.append(tokens)
        options = Options(
            max_tokens=chance.randint(1, 14),
            temperature=chance.choice([0, 1]),
            presence_penalty=chance.choice([0, 1]),
            seed=id,
        )
        yield Generate(id, Prompt(tokens, stable=len(tokens) - 1), options)


def check_isolation(model, memory, seed, speculator=None):
    """Returns which of the rarer paths it took."""
    chance = random.Random(seed)
    requests = list(random_requests(chance, 10))
    tight = memory.sequence_bytes(40) * [40, 2, 3][seed % 3]
    plan = replace(memory, chunk=chance.choice([1, 5, 16, 64]), state=tight)
    harness = Harness(model, plan, speculator)
    engine, scheduler = harness.engine, harness.engine.scheduler
    arriving, cancelled, paths = requests[::-1], set(), set()
    while arriving or not engine.is_idle:
        if arriving and chance.random() < 0.15:
            engine.add(arriving.pop())
        if scheduler.running and chance.random() < 0.02:
            cancelled.add(id := chance.choice(scheduler.running).id)
            engine.cancel(id)
        if scheduler.running and chance.random() < 0.02:
            scheduler.pause_youngest()
            paths.add("paused")
        if chance.random() < 0.02:
            scheduler.cache.shrink_to(scheduler.cache.nbytes // 2)
        engine.step()
        held = [
            s.state.capacity * memory.per_token + memory.per_sequence for s in scheduler.running
        ]
        assert sum(held) + scheduler.cache.nbytes <= tight
        paths |= {"batched"} if len(scheduler.running) > 1 else set()

    for request in requests:
        alone, found = Harness(model, memory).run(request)[request.id], harness.tokens[request.id]
        assert found == (alone[: len(found)] if request.id in cancelled else alone), "crossed over"
    scheduler.cache.shrink_to(0)
    assert (scheduler.reserved, scheduler.cache.nbytes, len(scheduler.waiting)) == (0, 0, 0)
    reused = any(isinstance(event, Prefilled) and event.cached for event in harness.events)
    return paths | {name for name, did in (("reused", reused), ("cancelled", cancelled)) if did}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that short requests grow their history, and snapshot where they part ways."""
    monkeypatch.setattr(memory_module, "HISTORY_BLOCK", 8)
    monkeypatch.setattr(sequence_module, "WORTH_A_SNAPSHOT", 4)


@pytest.mark.parametrize("name", ["llama", "qwen-moe", "kimi"])
def test_requests_are_isolated(name, device):
    model, memory = loaded(name, device)
    seeds = range(12 if device == "cpu" else 2)
    paths = set().union(*(check_isolation(model, memory, seed) for seed in seeds))
    assert paths == {"paused", "batched", "reused", "cancelled"}


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("llama", "llama-mixed"),
        ("qwen-moe", "qwen-moe-4bit"),
        ("kimi", "kimi-4bit"),
        ("qwen", True),
    ],
)
def test_drafts_change_no_token(name, draft, device, tmp_path):
    source, draft = (
        (with_head(name, tmp_path), True) if draft is True else (TINY / name, TINY / draft)
    )
    model, memory, drafter = loaded_with_drafter(source, device, draft)
    counts = Counter()
    for seed in range(6) if device == "cpu" else [3]:
        speculator = Simulated(drafter, cost=0)
        check_isolation(model, memory, seed, speculator)
        counts += speculator.counts
    assert counts["drafted"] > counts["accepted"]
    assert counts["accepted"] or draft is True  # A random head is seldom right.


def test_carries_that_are_not_rolled_back_are_caught(monkeypatch):
    model, memory, drafter = loaded_with_drafter(TINY / "qwen", "cpu", TINY / "qwen-4bit")
    monkeypatch.setattr(State, "note_recurrence", lambda *arguments: None)
    with pytest.raises(AssertionError, match="crossed over"):
        for seed in range(6):
            check_isolation(model, memory, seed, Simulated(drafter, cost=0))


def share_carries_in_a_batch(monkeypatch):
    def leaky(batch, mix, *packed, real=Batch.per_sequence):
        result = real(batch, mix, *packed)
        batch.spans[-1][0].carries[0] = batch.spans[0][0].carries[0]
        return result

    monkeypatch.setattr(Batch, "per_sequence", leaky)


def resume_with_the_latest_carries(monkeypatch):
    def stale(state, snapshot, real=State.fork):
        return real(state, replace(snapshot, carries=tuple(state.carries)))

    monkeypatch.setattr(State, "fork", stale)


@pytest.mark.parametrize("sabotage", [share_carries_in_a_batch, resume_with_the_latest_carries])
def test_a_broken_state_update_is_caught(sabotage, monkeypatch, device):
    model, memory = loaded("qwen-moe", device)
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match="crossed over"):
        for seed in range(4):
            check_isolation(model, memory, seed)


def test_running_out_of_memory_drops_caches_and_shrinks_chunks(device, monkeypatch):
    model, memory = loaded("qwen", device)
    requests = list(random_requests(random.Random(0), 4))
    wanted, calls = Harness(model, memory).run(*requests), itertools.count()

    def failing(*arguments, real=model.kernels.attention):
        if next(calls) == 10:
            raise RuntimeError("[metal::malloc] Attempting to allocate too much")
        return real(*arguments)

    monkeypatch.setattr(model.kernels, "attention", failing)
    harness = Harness(model, memory)
    assert harness.run(*requests) == wanted
    assert {e.incident.kind for e in harness.events if isinstance(e, Recovered)} == {"memory"}
    assert harness.engine.scheduler.memory.chunk < memory.chunk
    harness.run(replace(requests[0], id=9))
    assert harness.engine.scheduler.memory == memory


def test_memory_that_never_suffices_is_left_to_the_supervisor(monkeypatch):
    model, memory = loaded("llama", "cpu")
    monkeypatch.setattr(model.kernels, "attention", lambda *_: bytearray(1 << 62))
    with pytest.raises(MemoryError):
        Harness(model, memory).run(*random_requests(random.Random(0), 1))


def test_the_mlx_set_queues_the_next_step_before_it_reads_a_token():
    model, memory = loaded("qwen", "mlx-cpu")
    harness = Harness(model, memory)
    harness.engine.add(Generate(0, Prompt([20, 21], 1), Options(max_tokens=9, temperature=0)))
    while len(harness.tokens[0]) < 2:
        harness.engine.step()
    (sequence,) = harness.engine.scheduler.running
    assert [type(event).__name__ for event in harness.events[-2:]] == ["Stepping", "Decoded"]
    assert sequence.computed == len(sequence.tokens)


def test_a_token_that_shares_a_step_keeps_nothing_of_the_others_alive():
    model, _ = loaded("qwen", "mlx-cpu")

    def held_after(company):
        own, other = State(model.layout), State(model.layout)
        own.reserve(1)
        other.reserve(company)
        before = mx.get_active_memory()
        model(mx.arange(1 + company) % 300, [(own, 1), (other, company)], [])
        mx.eval(own.carries)
        del other
        own.histories.clear()
        mx.synchronize()
        return mx.get_active_memory() - before

    assert held_after(400) < 4 * held_after(20)
