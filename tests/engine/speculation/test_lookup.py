"""Drafts from the text itself, against a plain search."""

import random

from mlx_runner.engine.speculation.lookup import LONGEST_DRAFT, LONGEST_MATCH, Lookup


def searched(tokens):
    for length in range(min(LONGEST_MATCH, len(tokens) - 1), 0, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * LONGEST_DRAFT)[:LONGEST_DRAFT]
    return []


def test_the_guess_follows_the_latest_of_the_longest_matches():
    chance = random.Random(0)
    for kinds in (1, 2, 3, 30):
        lookup, tokens = Lookup(), []
        while len(tokens) < 150:
            tokens += chance.choices(range(kinds), k=chance.randint(1, 3))
            lookup.update(tokens)
            assert lookup.guess == searched(tokens)


def test_it_learns_whether_matches_go_on():
    def chance_after(tokens):
        lookup = Lookup()
        for length in range(1, len(tokens) + 1):
            lookup.update(tokens[:length])
        return lookup.chances[0]

    assert chance_after([*range(60), *range(50)]) > 0.95
    assert chance_after([token for n in range(10, 50) for token in (1, 2, n)] + [1, 2]) < 0.1
