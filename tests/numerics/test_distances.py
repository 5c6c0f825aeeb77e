"""No mask, row or value hides an error, and rounding stays within the allowance."""

import math

import pytest
import torch

from helpers.numerics import distances
from helpers.numerics.distances import as_rows, distance
from helpers.numerics.tensors import first_bad_row, overlaps_itself, same_layout
from helpers.numerics.tolerance import NO_EXPERIMENT, allowance

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def relative_error(actual, expected):
    return distance(actual, expected).worst()


def without_experiment(actual, expected):
    return distance(as_rows(actual), as_rows(expected)).worst(NO_EXPERIMENT)


def test_whole_and_rows_are_plain_lengths(monkeypatch):
    expected = torch.randn(9, 70).double() * torch.linspace(5, 9, 9)[:, None]
    actual = expected + torch.randn(9, 70)
    sizes = expected.norm(dim=1)
    rows = (actual - expected).norm(dim=1) / sizes.clamp(min=sizes.median())
    for piece in (1 << 20, 150, 16):
        monkeypatch.setattr(distances, "PIECE", piece)
        found = distance(actual, expected)
        assert found.whole == pytest.approx(float((actual - expected).norm() / expected.norm()))
        torch.testing.assert_close(found.rows, rows)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mask", ["min", "max", -math.inf, -1e4, -100.0])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.98])
def test_a_mask_hides_nothing(dtype, mask, share):
    mask = getattr(torch.finfo(dtype), mask) if isinstance(mask, str) else mask
    scores, hidden = torch.randn(16, 100).to(dtype), torch.arange(100) < 100 * share
    right, wrong = (x.masked_fill(hidden, mask) for x in (scores, scores * 1.3))
    assert distance(wrong, right).whole == pytest.approx(0.3, rel=0.02)
    assert relative_error(scores, right) > 0.35  # nor does a mask that is missing pass


def test_an_added_mask_and_each_dtypes_own_lowest_value_are_masks():
    scores, hidden = torch.randn(8, 8), torch.ones(8, 8).triu(1).bool()
    assert distance(1.3 * scores - 1e4 * hidden, scores - 1e4 * hidden).whole > 0.29
    wide, half = (
        scores.to(dtype).masked_fill(hidden, torch.finfo(dtype).min)
        for dtype in (torch.float32, torch.float16)
    )
    assert max(relative_error(half, wide), relative_error(wide, half)) < 1e-3


@pytest.mark.parametrize("offset", [0, -100])
def test_one_wrong_logit_stands_out_and_rounding_does_not(offset):
    exact = 4 * torch.randn(3, 50_257) + offset
    rounded = exact.bfloat16()
    assert relative_error(rounded, exact) < allowance(torch.bfloat16, 0.5)
    rounded[1, 5] += 7.75
    assert relative_error(rounded, exact) > allowance(torch.bfloat16, 12)
    assert int(distance(rounded, exact).local.argmax()) == 1


def test_channels_of_large_values_and_cancelling_sums_raise_no_alarm():
    x, weight = torch.randn(256, 64), torch.randn(64, 1024)
    weight[:, :3] *= 300
    rounded = x.bfloat16().float() @ weight.bfloat16().float()
    assert without_experiment(rounded.bfloat16(), x @ weight) < allowance(torch.bfloat16, 1)
    wave = torch.sin(torch.arange(4096) * math.pi / 8)
    spectra = torch.fft.fft(wave), torch.fft.fft(wave.double())
    assert without_experiment(*spectra) < allowance(torch.float32, 4)


def test_large_whole_numbers_keep_their_low_bits():
    assert relative_error(torch.tensor([2**60 + 1]), torch.tensor([2**60])) > 0


@pytest.mark.parametrize(
    ("row", "bad"),
    [
        ([1, -math.inf], False),
        ([-math.inf] * 2, True),
        ([1, math.inf], True),
        ([1, math.nan], True),
    ],
)
def test_minus_infinity_beside_a_number_is_a_mask(row, bad):
    assert first_bad_row(torch.tensor([[0.0, 0.0], row])) == (1 if bad else None)


@pytest.mark.parametrize("size", [24, 1 << 21])
def test_a_copy_keeps_strides_and_shared_memory(size):
    fused, storages = torch.randn(4, size), {}
    for view in (fused[:, 3:11], fused.T[:8], fused[1, :5].expand(3, 5), fused[::2, 1:9:3]):
        twin = same_layout(view, torch.float64)
        assert twin.stride() == view.stride() and torch.equal(twin.float(), view)
        assert overlaps_itself(view) == (0 in view.stride())
    whole, again = (same_layout(fused[:, :8], storages=storages) for _ in range(2))
    whole.zero_()
    assert not again.any() and fused.all()
