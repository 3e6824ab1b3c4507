"""The scheduler and the prefix cache are integer bookkeeping, so no weights are needed."""

from dataclasses import replace

import numpy as np

from mlx_runner.engine.memory import MemoryPlan
from mlx_runner.engine.prefix_cache import MOST_ENTRIES, Entry, PrefixCache
from mlx_runner.engine.scheduler import MOST_RUNNING, Scheduler


class Job:
    def __init__(self, length):
        self.tokens, self.computed, self.pauses = [1] * length, 0, 0
        self.keys, self.image_bytes = self.tokens, 0

    @property
    def next_stop(self):
        return len(self.tokens)

    def start(self, hit):
        self.computed = hit.length

    def pause(self):
        self.computed, self.pauses = 0, self.pauses + 1


def scheduler_for(*jobs, state=10**6):
    memory = MemoryPlan(context=10_000, chunk=64, state=state, per_token=1, per_sequence=0)
    scheduler = Scheduler(memory, PrefixCache(state))
    scheduler.waiting += jobs
    return scheduler


def step(scheduler):
    work = dict(scheduler.plan())
    assert scheduler.reserved + scheduler.cache.nbytes <= scheduler.memory.state
    for job, count in work.items():
        job.computed += count
        if job.computed == len(job.tokens):
            job.tokens.append(1)
    return work


def entry(tokens, resumable=None, nbytes=10):
    return Entry(np.array(tokens), resumable, nbytes, state=None)


def test_a_long_prefill_is_chunked_while_others_decode():
    short, long = Job(4), Job(1000)
    scheduler = scheduler_for(long, short)
    assert step(scheduler) == {short: 4, long: 60}
    assert step(scheduler) == {short: 1, long: 16}
    scheduler.remove(short)
    assert step(scheduler) == {long: 64}


def test_chunks_shrink_only_as_attention_grows():
    job = Job(5000)
    scheduler = scheduler_for(job)
    scheduler.memory = replace(scheduler.memory, scratch=64_000, scratch_per_score=1)
    chunks = []
    while job.computed < 5000:
        chunks.append(step(scheduler)[job])
        assert chunks[-1] * job.computed <= 64_000
    assert chunks[:15] == [64] * 15


def test_pressure_evicts_the_cache_then_queues():
    first, second = Job(300), Job(300)
    scheduler = scheduler_for(first, second, state=800)
    scheduler.cache.add(entry([5], nbytes=400))
    assert list(step(scheduler)) == [first]
    assert scheduler.cache.nbytes == 0
    scheduler.remove(first)
    assert list(step(scheduler)) == [second]


def test_growth_pauses_the_youngest_and_it_resumes():
    old, young = Job(250), Job(250)
    scheduler = scheduler_for(old, young, state=512)
    for _ in range(40):
        step(scheduler)
    assert (scheduler.running, old.pauses, young.pauses) == ([old], 0, 1)
    scheduler.remove(old)
    assert step(scheduler) == {young: 64}


def test_a_batch_has_a_largest_size():
    assert len(step(scheduler_for(*(Job(1) for _ in range(100))))) == MOST_RUNNING


def test_scratch_shrinks_the_chunk_as_the_context_grows():
    memory = MemoryPlan(
        10**6, 512, 0, 1, 0, scratch=10**6, scratch_per_token=10, scratch_per_score=1
    )
    assert [memory.tokens_per_step(n) for n in (90, 9990, 10**7)] == [512, 100, 1]
    assert replace(memory, scratch_per_score=0).tokens_per_step(1 << 18) == 128


def test_history_resumes_anywhere_and_carries_only_at_snapshots():
    for resumable, wanted in ((None, 3), ([2, 5], 2), ([4], 0)):
        cache = PrefixCache(100)
        cache.add(entry([1, 2, 3, 4, 5], resumable))
        hit = cache.find([1, 2, 3, 9, 9])
        assert (hit.length, hit.shared) == (wanted, 3)


def test_the_last_token_is_always_computed():
    cache = PrefixCache(100)
    cache.add(entry([1, 2, 3]))
    assert cache.find([1, 2, 3]).length == 2


def test_the_least_recently_used_goes_first():
    cache = PrefixCache(25)
    cache.add(entry([1, 1]))
    cache.add(entry([2, 2]))
    cache.find([1, 1, 0])
    cache.add(entry([3, 3]))
    assert [cache.find([token, token, 0]).length for token in (1, 2, 3)] == [2, 0, 2]


def test_entries_are_bounded_and_a_longer_one_replaces_its_prefix():
    cache = PrefixCache(10**6)
    cache.add(entry([1, 2]))
    cache.add(entry([1, 2, 3]))
    assert cache.nbytes == 10
    for token in range(100):
        cache.add(entry([token, 0]))
    assert cache.nbytes == 10 * MOST_ENTRIES
