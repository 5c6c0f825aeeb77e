"""The search, against a look at every release."""

import math
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.checks.releases.bisecting import changed_intervals, next_index


def search(row, every):
    results = {0: row[0], len(row) - 1: row[-1]}
    while (place := next_index(results, every)) is not None:
        assert place not in results
        results[place] = row[place]
    return changed_intervals(results, every), len(results) - 2


@settings(max_examples=200)
@given(st.lists(st.integers(0, 3), max_size=40), st.sets(st.integers(1, 40)), st.booleans())
def test_it_finds_what_running_every_release_would(middle, broken, every):
    row = [0, *(None if n in broken else x for n, x in enumerate(sorted(middle), 1)), 3]
    usable = [n for n, result in enumerate(row) if result is not None]
    expected = [(a, b) for a, b in pairwise(usable) if row[a] != row[b]]
    assert search(row, every)[0] == (expected if every else expected[:1])


def test_it_takes_the_fewest_runs_and_steps_away_from_broken_releases():
    for first_bad in range(1, 100):
        assert search([n >= first_bad for n in range(100)], False)[1] <= math.ceil(math.log2(99))
    found, runs = search([None if 40 <= n < 60 else n >= 90 for n in range(100)], False)
    assert found == [(89, 90)] and runs <= 9
