"""`check_sampler`: its two error rates, its reports, and what it refuses."""

import numpy as np
import pytest
import torch
from scipy import stats

from helpers import check_sampler
from helpers.checks.samplers.counts import SHARES, p_values
from helpers.checks.samplers.independence import _split_half_test
from helpers.runtime.errors import InputError
from tests.checks.sampler_rates import buggy_samplers, correct_samplers, failures, sampler, zipf

LARGE, SMALL = zipf(128_000), np.array([0.4, 0.3, 0.2, 0.1, 0.0])
BUGS = list(buggy_samplers(LARGE, None))


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


def test_a_correct_sampler_passes_and_the_report_says_what_it_could_see(rng):
    report = check_sampler(sampler(LARGE, rng), LARGE)
    report.assert_ok(require=report.names)
    assert not report.findings and report.counts.sum() == report.draws == 200_000
    assert report.smallest_bias < 0.005 and report.smallest_cut < 2e-4
    assert "at most 1 in 1,000" in str(report) and "90% of the time" in str(report)


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_found_among_128_000_tokens(bug, rng):
    draw, finding = buggy_samplers(LARGE, rng)[bug]
    report = check_sampler(draw, LARGE)
    assert finding in report.findings and not report.ok and "try next" in str(report)


@pytest.mark.parametrize("name", correct_samplers())
def test_false_alarms_are_within_the_stated_rate(name, rng):
    true, target = correct_samplers()[name]  # a loose rate, so that a few trials can test it
    assert failures(sampler(true, rng), target, 15, draws=2000, false_alarm_rate=0.2) <= 3


def test_the_rate_is_not_overspent_and_a_count_keeps_its_part_exactly():
    assert sum(SHARES.values()) <= 1
    seen = np.arange(301)
    for p in (1e-7, 0.003, 0.5, 0.999):
        chance = p_values(seen, 300, np.full(301, p), np.full(301, p))
        for level in (1e-6, 1e-3, 0.1):
            assert stats.binom.pmf(seen[chance <= level], 300, p).sum() <= level


def test_the_spread_keeps_its_part(rng):
    assert sum(bool(_split_half_test(rng.integers(50, size=200), 0.2)) for _ in range(100)) <= 20


def test_the_smallest_bias_is_seen_as_often_as_stated_and_a_third_of_it_is_not(rng):
    report = check_sampler(sampler(SMALL, rng), SMALL, draws=2000)

    def found(bias):
        true = np.r_[0.4 + bias, SMALL[1:] * (0.6 - bias) / 0.6]
        return failures(sampler(true, rng), SMALL, 30, draws=2000)

    least = stats.binom.ppf(0.01, 60, report.power)  # the count is itself random
    assert found(report.smallest_bias) + found(-report.smallest_bias) >= least
    assert found(report.smallest_bias / 3) <= 6


def test_the_smallest_cut_is_seen(rng):
    p = np.sort(zipf(500, 3))[::-1]
    cut = check_sampler(sampler(p, rng), p, draws=20_000).smallest_cut
    kept = np.cumsum(p[::-1])[::-1] > cut * 1.000001
    assert "head-or-tail" in check_sampler(sampler(p * kept, rng), p, draws=20_000).findings


def test_the_tokens_are_named(rng):
    draw = sampler([0.4, 0.2, 0.2, 0.2, 0], rng)
    for names in (list("abcde"), {1: "b", 3: "d"}, "abcde".__getitem__):
        report = check_sampler(draw, SMALL, draws=4000, names=names)
        assert (report.too_often, report.too_seldom) == ((3,), (1,))
        assert "token 3 'd'" in str(report) and "token 1 'b'" in str(report)


@pytest.mark.parametrize(
    "stray, finding",
    [(4, "outside-support"), (5, "outside-vocabulary"), (-1, "outside-vocabulary")],
)
def test_one_stray_draw_is_a_finding(stray, finding, rng):
    ids = iter([stray, *sampler(SMALL, rng)(1999)])
    report = check_sampler(lambda n: [next(ids) for _ in range(n)], SMALL, draws=2000)
    assert report.findings == {finding} and report.evidence[finding].tokens == (stray,)


def test_counts_are_skipped_and_not_passed_if_no_draw_is_in_the_support():
    report = check_sampler(lambda n: [4] * n, SMALL, draws=2000)
    assert report.findings == {"outside-support"} and "too-seldom" in report.skipped


def test_a_draw_of_a_zero_is_a_finding_in_float16_too(rng):
    true = np.r_[0.7, 0.3, np.full(20_000, 2e-8)]
    report = check_sampler(sampler(true, rng), torch.tensor(true).half(), draws=20_000)
    assert report.findings == {"outside-support"} and "underflowed" in str(report)


def test_half_precision_is_inferred_from_the_values_but_not_for_halves_and_quarters(rng):
    rounded = torch.tensor(SMALL).bfloat16().float()
    assert "bfloat16" in check_sampler(sampler(SMALL, rng), rounded, draws=500).notes[0]
    assert not check_sampler(sampler([3, 1], rng), [0.75, 0.25], draws=500).notes


def test_the_tokens_that_a_float32_sum_skips_are_rounding(rng):
    p = (torch.randn(128_000) * 3).softmax(-1)
    edges = np.cumsum(p.numpy())
    report = check_sampler(sampler(np.diff(edges, prepend=0), rng), p, draws=400_000)
    assert report.ok and report.findings == {"rounding"}


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda p: p ** (1 / 0.7), "a temperature 0."),
        (lambda p: p * (p >= np.sort(p)[-10]), "the likeliest 10 tokens"),
        (lambda p: p == p.max(), "greedy"),
        (lambda p: p == p.min(), "a seed"),
        (lambda p: np.roll(p, -1), "too low by 1"),
    ],
)
def test_a_common_bug_is_named(change, words, rng):
    p = zipf(100)
    assert words in check_sampler(sampler(change(p), rng), p, draws=5000).explanation


def test_drawing_without_replacement_is_found(rng):
    report = check_sampler(lambda n: rng.permutation(5000)[:n], zipf(5000, 0), draws=8000)
    assert report.findings == {"repeats"} and "too-often" in report.skipped


def test_any_container_will_do_and_a_reused_buffer_is_copied(rng):
    draw, buffer, asked = sampler(SMALL, rng), np.zeros(300, int), []

    def in_place(n):
        asked.append(n)
        buffer[:n] = draw(n)
        return buffer[:n]

    assert check_sampler(in_place, SMALL.tolist(), draws=1000, batch=300).ok
    assert asked == [300, 300, 300, 100]
    for wrap in (
        list,
        iter,
        lambda x: torch.tensor(x).int()[:, None],
        lambda x: [*torch.tensor(x)],
    ):
        assert check_sampler(lambda n, f=wrap: f(draw(n)), torch.tensor(SMALL)[None], draws=500).ok


def test_too_few_draws_are_an_error_unless_they_show_something(rng):
    for draws in (1, 3, 30):
        with pytest.raises(InputError, match="too few draws"):
            check_sampler(sampler(SMALL, rng), SMALL, draws=draws)
    assert check_sampler(lambda n: [4] * n, SMALL, draws=3).too_often == (4,)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"probabilities": [2.0, -1.0]}, "softmax"),
        ({"probabilities": [0.0, -np.inf]}, "softmax"),
        ({"probabilities": [0.5, 0.4]}, "sum to 0.9"),
        ({"probabilities": [0.5, np.nan]}, "NaN, first at token 1"),
        ({"probabilities": np.eye(2) / 2}, "shape"),
        ({"probabilities": []}, "shape"),
        ({"probabilities": None}, "row of numbers"),
        ({"draw": [0, 1]}, "function"),
        ({"draw": lambda n: None}, "not NoneType"),
        ({"draw": lambda n: [0] * (n - 1)}, "shape"),
        ({"draw": lambda n: np.zeros((2, n // 2), int)}, "shape"),
        ({"draw": lambda n: torch.zeros(n, dtype=torch.bfloat16)}, "integer token ids"),
        ({"draws": 0}, "positive integer"),
        ({"batch": 2.5}, "positive integer"),
        ({"false_alarm_rate": 1}, "false_alarm_rate"),
        ({"names": ["a"]}, "one name for each"),
        ({"names": {"a": 0}}, "ids to names"),
        ({"dtype": torch.int8}, "dtype"),
    ],
)
def test_bad_input_gets_a_clear_error(changes, words):
    with pytest.raises(InputError, match=words):
        check_sampler(**{"draw": lambda n: [0] * n, "probabilities": [1, 0]} | changes)
