import pytest
import torch

from helpers.numerics.distances import distance
from helpers.numerics.tolerance import Noise, Tolerance

BF16 = torch.bfloat16
EPS = torch.finfo(BF16).eps
EXPECTED = torch.randn(16, 256, generator=torch.Generator().manual_seed(0))


def scattered(size, seed=1):
    """Values whose relative error is exactly `size`, and points every way."""
    signs = torch.randint(2, EXPECTED.shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return EXPECTED * (1 + size * signs)


def noise_of(size):
    return Noise.of(distance(scattered(size, seed), EXPECTED) for seed in (2, 3))


@pytest.mark.parametrize(
    ("ulps", "noise", "limit"), [(1, 0, EPS), (5, 0, 5 * EPS), (5, 0.05, EPS + 0.15)]
)
def test_the_limit_is_a_ulp_and_three_times_the_noise(ulps, noise, limit):
    tolerance = Tolerance(BF16, ulps, noise_of(noise))
    assert tolerance.judge(EXPECTED.clone(), EXPECTED).status == "equal"
    assert tolerance.judge(scattered(0.98 * limit), EXPECTED).status == "rounding"
    assert tolerance.judge(scattered(1.02 * limit), EXPECTED).status == "wrong"


def test_a_wrong_factor_shows_through_larger_noise():
    tolerance = Tolerance(BF16, 12, noise_of(0.04))
    assert not tolerance.judge(scattered(0.04), EXPECTED).wrong
    assert "scale" in tolerance.judge(1.03 * scattered(0.04), EXPECTED).text


def test_only_the_row_that_magnifies_rounding_is_excused():
    def off_in(row):
        return EXPECTED.index_copy(0, torch.tensor([row]), scattered(0.2)[row, None])

    tolerance = Tolerance(BF16, noise=Noise.of([distance(off_in(3), EXPECTED)]))
    assert not tolerance.judge(off_in(3), EXPECTED).wrong
    verdict = tolerance.judge(off_in(5), EXPECTED)
    assert verdict.wrong and verdict.row == 5


def test_noise_that_would_explain_anything_is_no_pass():
    assert Tolerance(BF16, noise=noise_of(0.2)).judge(scattered(0.3), EXPECTED).status == (
        "inconclusive"
    )
    assert Noise.of([distance(EXPECTED / 0, EXPECTED)]).whole == 0


def test_integers_and_shapes_must_be_equal():
    ids = torch.arange(1000, 1100)
    assert Tolerance(BF16, noise=Noise(0.1)).judge(ids + (ids == 1050), ids).wrong
    assert Tolerance(BF16).judge(EXPECTED[1:], EXPECTED).wrong
