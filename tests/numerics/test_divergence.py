import copy
import dataclasses

import pytest
import torch
from torch import nn

from helpers import PartlyCompared, first_divergence
from helpers.numerics.trace.record import ModelProgram, record
from helpers.numerics.trace.store import TensorStore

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


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(32, 64), nn.ReLU(inplace=True), nn.Linear(64, 32)
        self.between = lambda x: x

    def forward(self, x):
        hidden = self.up(x)
        self.act(hidden)  # its result is not used: the change in place is
        return x + self.down(self.between(hidden))


class DoubledBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: 2 * gradient)


def two_stacks(dtype=torch.float32):
    good = nn.Sequential(*[Block() for _ in range(4)])
    return good, copy.deepcopy(good).to(dtype), torch.randn(9, 32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_second_maker_is_told_from_the_inheritors(dtype):
    good, bad, x = two_stacks(dtype)
    assert first_divergence(good, bad, x) is None
    bad[1].up.weight.data *= 2
    bad[3].down.weight.data *= 1.2
    found = first_divergence(good, bad, x)
    assert (found.module, found.maker, found.makers) == ("1.up", "1.up", ("1.up", "3.down"))
    assert {"1.down", "2.up", "3", ""} <= set(found.inheritors) and "0" not in found.inheritors
    assert "other root causes: 3.down" in str(found)
    drawn = {line.get_label(): line.get_xdata() for line in found.plot().axes[0].lines}
    assert [found.layers[i].module for i in drawn["makes"]] == ["1.up", "3.down"]


def test_a_bug_between_submodules_is_their_parents():
    good, bad, x = two_stacks()
    bad[2].between = torch.tanh
    found = first_divergence(good, bad, x)
    assert (found.module, found.makers) == ("2.down", ("2",)) and "2.down" in found.inheritors


def test_other_inputs_are_no_modules_bug():
    good, _, x = two_stacks()
    found = first_divergence(good, good, x, inputs_b=x + 1)
    assert (found.module, found.maker, found.makers) == ("0.up", None, ())
    assert "root cause: the inputs" in str(found)


def test_select_may_pick_by_a_mask_or_compute():
    good, bad, x = two_stacks()
    bad[1].up.bias.data += 1
    found = first_divergence(good, bad, x, select=lambda out: out[torch.arange(9) % 2 == 0])
    assert (found.module, found.maker) == ("1.up", "1.up")
    found = first_divergence(good, bad, x, select=lambda out: out.float().mean(0))
    assert (found.module, found.maker) == ("1.up", None) and "not known" in str(found)


def test_a_wrong_backward_shows_only_in_gradients():
    good, bad, x = two_stacks()
    assert first_divergence(good, bad, x, gradients=True, exact=True) is None
    bad[1].between = DoubledBackward.apply
    assert first_divergence(good, bad, x, exact=True) is None
    with torch.no_grad():
        found = first_divergence(good, bad, x, loss=lambda out: out.square().sum())
    assert found.backward and (found.module, found.makers) == ("1.act", ("1",))
    assert "0.up" in found.inheritors and "2" in found.agreed
    assert all(p.grad is None for p in [*good.parameters(), *bad.parameters()])


def test_traced_gradients_are_autograds():
    good, _, x = two_stacks()
    outputs = record(
        ModelProgram(good, (x,), loss=lambda y: y.square().sum()), TensorStore()
    ).outputs
    good(x.requires_grad_()).square().sum().backward()
    torch.testing.assert_close(outputs["", 0, True]["input[0]"].load(), x.grad)
    torch.testing.assert_close(outputs["1.up", 0, True]["weight"].load(), good[1].up.weight.grad)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_wrong_weight_gradient_is_named(dtype):
    good, bad, x = two_stacks(dtype)
    assert first_divergence(good, bad, x, gradients=True) is None
    bad[2].down.weight.register_hook(lambda gradient: gradient / 2)
    found = first_divergence(good, bad, x, gradients=True)
    assert (found.module, found.output, found.inheritors) == ("2.down", "weight", ())
    assert "in the gradient of weight" in str(found)


def test_one_run_does_not_disturb_the_next():
    class Table(nn.Module):
        def __init__(self, value):
            super().__init__()
            self.table = nn.Buffer(torch.full((3,), value))

        def forward(self, x, seen):
            seen.append(len(seen))
            return SimpleResult(self.table, x.add_(len(seen)))

    good, bad, x, seen = Table(1.0), Table(2.0), torch.zeros(3), []
    assert first_divergence(good, good, x, kwargs={"seen": seen}) is None
    assert first_divergence(good, bad, x, seen).output == ".table"
    assert bad.table.tolist() == [2, 2, 2] and not x.any()
    assert seen == [0, 1]  # as after two ordinary calls
    apart = [], []
    first_divergence(good, bad, x, apart[0], inputs_b=(x, apart[1]))
    assert apart == ([0], [0])
    dropout = nn.Dropout()
    assert first_divergence(dropout, dropout, torch.ones(99), exact=True) is None


@dataclasses.dataclass(frozen=True)
class SimpleResult:
    table: torch.Tensor
    x: torch.Tensor


@pytest.mark.parametrize("scales", [[3, 1, 1], [3, 1, 3]])
def test_a_bug_that_spares_the_patched_rerun_is_still_reported(scales):
    good, bad, x = two_stacks()
    scales = iter(scales)
    bad[1].between = lambda hidden: hidden * next(scales)
    assert first_divergence(good, bad, x).module == "1.down"


class To(nn.Module):
    def __init__(self, dtype, scale=1):
        super().__init__()
        self.dtype, self.scale = dtype, scale

    def forward(self, x):
        return (x.float() * self.scale).to(self.dtype)


@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_a_narrow_output_excuses_nothing_after_it(narrow):
    good = nn.Sequential(nn.Linear(32, 32), To(narrow), To(torch.float32), nn.Linear(32, 32))
    x = torch.randn(9, 32)
    wide = nn.Sequential(good[0], To(torch.float32), *good[2:])
    assert first_divergence(wide, good, x) is None
    for reference in (good, wide):
        for place in (1, 2):
            bad = copy.deepcopy(good)
            bad[place].scale = 1.5
            assert first_divergence(reference, bad, x).maker == str(place)
        bad = copy.deepcopy(good)
        bad[3].weight.data *= 1.001
        assert first_divergence(reference, bad, x).maker == "3"


def test_autocast_and_complex_values_get_their_own_rounding():
    good, x = network(), torch.randn(9, 32)
    cast = copy.deepcopy(good)
    cast.forward = torch.autocast("cpu", torch.bfloat16)(cast.forward)
    assert first_divergence(good, cast, x, gradients=True) is None
    wide = nn.Linear(8, 8, dtype=torch.complex128)
    narrow, z = nn.Linear(8, 8, dtype=torch.complex64), torch.randn(4, 8, dtype=torch.complex64)
    narrow.load_state_dict(wide.state_dict())
    assert first_divergence(wide, narrow, z.cdouble(), inputs_b=z, gradients=True) is None
    narrow.weight.data.imag.neg_()
    assert first_divergence(wide, narrow, z.cdouble(), inputs_b=z).maker == ""


def test_a_nan_is_blamed_on_its_source_outside_the_selected_rows():
    class Mix(nn.Module):
        def forward(self, x):
            return x + 0 * x.sum(0)

    class Unit(nn.Module):
        def forward(self, x):
            return x / x.norm(dim=1, keepdim=True)

    model, x = nn.Sequential(Unit(), Mix()), torch.randn(3, 8)
    padded = torch.cat([torch.zeros(1, 8), x])
    found = first_divergence(model, model, x, inputs_b=padded, select=lambda y: y[-3:])
    assert (found.module, found.makers) == ("1", ("0",)) and "aten.div" in str(found)


def test_a_tie_that_rounding_makes_in_a_max_pool_is_no_bug():
    wide = nn.Sequential(nn.Conv1d(1, 1, 1, bias=False), nn.MaxPool1d(2))
    wide[0].weight.data.fill_(1)
    x = 1 + torch.arange(8.0)[None, None] * 1e-5
    assert first_divergence(wide, copy.deepcopy(wide).half(), x, gradients=True) is None


def test_lazy_scripted_and_recurrent_modules():
    lazy, x = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()), torch.randn(4, 8)
    assert first_divergence(lazy, lazy, x) is None
    lstm, packed = nn.LSTM(8, 8), nn.utils.rnn.pack_sequence([x, x[:2]])
    assert first_divergence(lstm, copy.deepcopy(lstm).double(), packed, gradients=True) is None
    good = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    with pytest.warns(UserWarning, match="1 of 3 modules"), torch.inference_mode():
        assert first_divergence(good, torch.jit.script(good), x) is None


def test_results_that_rounding_alone_drives_apart_are_listed_as_inconclusive():
    class Logistic(nn.Module):
        def forward(self, x):
            return 1 - 2 * x * x

    chaos, x = nn.Sequential(*(Logistic() for _ in range(20))), torch.rand(4, 16)
    with pytest.warns(PartlyCompared, match="result, where rounding could hide any bug"):
        assert first_divergence(chaos, chaos, x.half().float(), inputs_b=x.half()) is None
