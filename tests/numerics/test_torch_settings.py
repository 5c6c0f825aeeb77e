"""A default device or autocast is for the user's code, and leaves the tools' own tensors alone.

The meta device stands in for a GPU: a tensor that lands there cannot meet one on the CPU.
"""

import copy

import pytest
import torch
from torch import nn

from helpers import check_decode, diagnose, first_divergence, trace
from helpers.numerics.distances import distance


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.expert, self.scale = nn.Linear(16, 4), nn.Linear(16, 16), 1.0

    def forward(self, x):
        return self.expert(x) * self.router(x).topk(2).values[:, :1] * self.scale


@pytest.mark.parametrize("saved", [False, True])
def test_a_divergence_is_found_under_a_default_device(saved, tmp_path):
    torch.manual_seed(0)
    right, x = Routed(), torch.randn(8, 16)
    wrong = copy.deepcopy(right)
    wrong.scale = 1.001
    with torch.device("meta"):
        a = trace(right, x, to=tmp_path / "a.trace", gradients=True) if saved else right
        assert first_divergence(a, right, x, gradients=True) is None
        found = first_divergence(a, wrong, x, gradients=True)
    assert (found.maker, found.notes, found.skipped) == ("", (), ())


def test_the_checks_draw_their_inputs_under_a_default_device():
    torch.manual_seed(0)
    table, requests = torch.randn(9, 16), [torch.randn(n, 16) for n in (3, 5, 4)]

    def decode(tokens, prompt):
        return table[tokens[:, prompt - 1 :]].unbind(1)

    def leaky(batch):
        return [x + torch.cat(batch).mean() for x in batch]

    expected = diagnose(leaky, requests).findings
    with torch.device("meta"):
        check_decode(decode, decode, [(2, 2, 5)], vocab_size=9).assert_ok()
        assert diagnose(leaky, requests).findings == expected


@pytest.mark.parametrize("factor", [1.0, 1.004])
def test_autocast_does_not_hide_the_scale_of_small_values(factor):
    expected = 1e-6 * torch.randn(4, 256)
    with torch.autocast("cpu", torch.float16):
        found = distance(expected * factor, expected)
    assert found.scale == pytest.approx(factor - 1, abs=1e-6)
