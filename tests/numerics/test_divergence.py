import copy

import pytest
import torch
from torch import nn

from helpers import first_divergence

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def network():
    blocks = [nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True)) for _ in range(4)]
    return nn.Sequential(*blocks)


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_names_the_changed_module_and_passes_a_copy(dtype):
    good, x = network().to(dtype), torch.randn(9, 32).to(dtype)
    bad = copy.deepcopy(good)
    assert first_divergence(good, bad, x, exact=True) is None
    bad[2][0].weight.data *= 1.2
    found = first_divergence(good, bad, x)
    assert found.module == "2.0" and found.agreed[-1] == "1" and "2.0" in str(found)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_counts_only_when_exact(dtype):
    wide, x = network().double(), torch.randn(9, 32).double()
    narrow = copy.deepcopy(wide).to(dtype)
    assert first_divergence(wide, narrow, x, inputs_b=x.to(dtype)) is None
    assert first_divergence(wide, narrow, x, inputs_b=(x.to(dtype),), exact=True).module == "0.0"


def test_a_later_change_in_place_does_not_hide_a_difference():
    good = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    good[0].bias.data.fill_(-100)
    bad = copy.deepcopy(good)
    bad[0].bias.data.fill_(-200)
    assert first_divergence(good, bad, torch.randn(2, 4)).module == "0"


def test_one_model_on_two_inputs():
    class Centre(nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    x, first = torch.randn(128, 32), lambda out: out[:37]
    model = network()
    assert first_divergence(model, model, x[:37], inputs_b=(x,), select=first) is None
    assert "shapes differ" in str(first_divergence(model, model, x[:37], inputs_b=(x,)))
    model.insert(2, Centre())
    assert first_divergence(model, model, x[:37], inputs_b=(x,), select=first).module == "2"


def test_a_module_called_twice_with_a_nested_result():
    class Pair(nn.Module):
        def forward(self, x):
            return x, {"twice": 2 * x, "nothing": None}

    class Model(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.pair, self.shift = Pair(), shift

        def forward(self, x):
            return self.pair(self.pair(x)[1]["twice"] + self.shift)

    found = first_divergence(Model(0), Model(1), torch.randn(3))
    assert (found.module, found.call, found.output) == ("pair", 1, "[0]")


def test_nan_is_a_divergence_and_hooks_are_removed_after_an_error():
    good = network()
    bad = copy.deepcopy(good)
    bad[1][0].bias.data[0] = float("nan")
    assert first_divergence(good, bad, torch.randn(2, 32)).module == "1.0"
    with pytest.raises(RuntimeError):
        first_divergence(good, bad, torch.randn(2, 5))
    assert not any(module._forward_hooks for module in good.modules())
