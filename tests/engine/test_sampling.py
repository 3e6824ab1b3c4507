import numpy as np
import pytest

from mlx_runner.engine.sampling import Sampler
from mlx_runner.kernels import kernels_for
from mlx_runner.options import Options

PROBABILITIES = np.array([0.04, 0.4, 0.1, 0.25, 0.01, 0.2], np.float32)
LOGITS = np.log(PROBABILITIES) + 3


@pytest.fixture
def draw(device):
    kernels = kernels_for(device, "float32")

    def draw(logits=LOGITS, position=0, counts=None, banned=(), forced=None, **options):
        sampler = Sampler(kernels, Options(**{"seed": 1, "temperature": 1} | options))
        logits = kernels.array(np.array(logits, np.float32))
        return sampler.draw(logits, position, counts or {}, banned=banned, forced=forced)

    return draw


@pytest.mark.parametrize(
    ("options", "kept", "power"),
    [
        ({}, range(6), 1),
        ({"temperature": 0.5}, range(6), 2),
        ({"top_k": 2}, [1, 3], 1),
        ({"top_k": 1_000_000}, range(6), 1),
        ({"top_p": 0.7}, [1, 3, 5], 1),
        ({"top_p": 0}, [1], 1),
        ({"min_p": 0.2}, [1, 2, 3, 5], 1),
        ({"top_k": 3, "top_p": 0.7}, [1, 3], 1),
    ],
)
def test_draws_follow_the_distribution(draw, options, kept, power):
    wanted = np.zeros(6)
    wanted[kept] = PROBABILITIES[kept] ** power
    wanted /= wanted.sum()
    tokens = [draw(position=position, **options).token.item() for position in range(1000)]
    found = np.bincount(tokens, minlength=6) / 1000
    assert (np.abs(found - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / 1000)).all()


def test_noise_is_gumbel_and_unrelated_between_tokens_and_positions():
    sampler = Sampler(kernels_for("cpu", "float32"), Options(seed=0))
    first, second = (sampler._noise(np.arange(250_000), position) for position in (0, 1))
    assert (first.mean(), first.var()) == pytest.approx((np.euler_gamma, np.pi**2 / 6), abs=0.02)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.01


def test_a_draw_depends_on_seed_and_position_and_not_on_the_device(draw):
    flat = np.zeros(5000, np.float32)
    keys = [(1, 0), (1, 1), (2, 0), (-1, 0), (10**30, 0)]
    tokens = [draw(flat, position, seed=seed).token.item() for seed, position in keys]
    on_cpu = kernels_for("cpu", "float32")
    assert len(set(tokens)) == len(keys)
    assert tokens == [Sampler(on_cpu, Options(seed=s)).draw(flat, p, {}).token[0] for s, p in keys]


@pytest.mark.parametrize(
    ("logits", "options", "wanted"),
    [
        ([2, 1], {"presence_penalty": 0.9}, 0),
        ([2, 1], {"presence_penalty": 1.1}, 1),
        ([2, 1], {"frequency_penalty": 0.3}, 0),
        ([2, 1], {"frequency_penalty": 0.4}, 1),
        ([2, 1], {"repetition_penalty": 1.9}, 0),
        ([2, 1], {"repetition_penalty": 2.1}, 1),
        ([-1, -2], {"repetition_penalty": 2.1}, 1),
    ],
)
def test_penalties(draw, logits, options, wanted):
    assert draw(logits, counts={0: 3}, temperature=0, **options).token.item() == wanted


def test_logprobs_are_the_raw_top_and_the_chosen(draw):
    drawn = draw(counts={1: 1, 3: 1}, presence_penalty=9, temperature=0, logprobs=2)
    assert drawn.logprobs() == pytest.approx({t: np.log(PROBABILITIES[t]) for t in (1, 3, 5)})
    assert draw(forced=4, logprobs=0).logprobs() == pytest.approx({4: np.log(0.01)})


def test_a_ban_holds_only_where_the_model_has_another_way(draw):
    logits = np.zeros(300)
    logits[7] = 30
    assert draw(logits, banned={7}).token.item() == 7
    logits[9] = 15
    assert draw(logits, banned={7}).token.item() == 9


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 2, "top_p": 0.5}])
def test_logits_that_are_not_finite_are_noticed(draw, bad, options):
    assert not draw([1, bad, 2], **options).is_finite.item()


@pytest.mark.parametrize("size", [49_152, 32_064, 32_001])
@pytest.mark.parametrize("clustered", [False, True])
def test_the_likeliest_of_a_large_vocabulary_are_found(draw, size, clustered):
    logits = np.random.default_rng(size).permutation(size) / 1000
    if clustered:
        logits = np.sort(logits)
    wanted = np.argsort(-logits)[:20].tolist()
    assert list(draw(logits, top_k=20, logprobs=20).logprobs()) == wanted
