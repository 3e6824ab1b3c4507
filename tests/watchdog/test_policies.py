"""The ladder, the stall clock and the pace are arithmetic on the time that they are given."""

import math

import pytest

from mlx_runner import RequestError, Watchdog
from mlx_runner.watchdog import clock, pace
from mlx_runner.watchdog.ladder import Ladder


@pytest.fixture
def now(monkeypatch):
    now = [0.0]
    fake_time = type("Time", (), {"monotonic": staticmethod(lambda: now[0])})
    monkeypatch.setattr(clock, "time", fake_time)
    monkeypatch.setattr(pace, "time", fake_time)
    return now


def test_the_ladder_resets_after_a_healthy_stretch():
    ladder = Ladder("gpu", fallback=True)
    assert ladder.climb([1], now=0) == "restarted"
    ladder.progressed(1, now=100)
    assert ladder.climb([1], now=101) == "restarted"
    ladder.progressed(1, now=102)
    assert ladder.climb([1], now=103) == "fell_back"


def test_a_neighbours_progress_does_not_excuse_a_request():
    ladder = Ladder("cpu", fallback=True)
    for now in (0, 100, 200):
        ladder.climb([1, 2], now)
        ladder.progressed(2, now + 50)
    assert (ladder.is_spent(1), ladder.is_spent(2)) == (True, False)


def test_only_a_request_that_saw_no_fault_resets_the_ladder():
    for submitted, wanted in ((-1, "fell_back"), (1, "restarted")):
        ladder = Ladder("gpu", fallback=True)
        ladder.climb([1], now=0)
        ladder.completed(submitted)
        assert ladder.climb([2], now=2) == wanted


def test_the_first_device_is_retried_with_back_off():
    ladder, waits = Ladder("auto", fallback=True), []
    ladder.resolve("gpu")
    ladder.climb([], now=0)
    for _ in range(4):
        assert ladder.climb([], now=0) == "fell_back"
        waits.append(next(seconds for seconds in range(9999) if ladder.retry_home(seconds)))
        assert ladder.device == "gpu"
    assert waits == [30, 60, 120, 240]


def test_a_stuck_decode_step_is_noticed_within_15_seconds_and_sleep_is_not_counted(now):
    stall = clock.StallClock()
    stall.progress()
    stall.allowance = pace.Pace(0.05).begin([(500, 1)])
    now[0] += 3600
    stall.tick(has_work=True)
    while stall.silence <= stall.deadline(None, earlier_faults=0):
        now[0] += clock.TICK_SECONDS
        stall.tick(has_work=True)
    assert 5 < now[0] - 3600 < 15
    assert stall.deadline(math.inf, 0) == math.inf


def test_a_slow_prefill_is_allowed_what_it_needs(now):
    measured = pace.Pace(0.5)
    for position in range(0, 100_000, 512):
        needs = 512 * 0.4 * (1 + position / 3000)
        assert needs < measured.begin([(position, 512)]) < 6 * needs
        now[0] += needs
        measured.end()
    assert measured.begin([(10, 1)]) < 10


def test_first_chunks_are_small_where_their_deadline_would_be_long():
    slow, quick = pace.Pace(0.1), pace.Pace(0.005)
    assert slow.begin([(0, slow.most_tokens)]) < 10
    assert quick.most_tokens >= 512


def test_one_suspended_step_does_not_set_the_pace(now):
    measured = pace.Pace(0.05)
    measured.begin([(0, 1)])
    now[0] += 3600
    measured.end()
    assert measured.begin([(1, 1)]) < 1


@pytest.mark.parametrize(
    "fields",
    [{"stall_timeout": 0}, {"timeout": math.nan}, {"thinking_budget": -1}, {"on_loop": "no"}],
)
def test_bad_settings_are_named(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        Watchdog(**fields)
