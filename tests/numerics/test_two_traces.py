"""Two traces get the verdict that the two live models would."""

import copy
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import first_divergence
from helpers.cli import main
from helpers.numerics.divergence.coverage import PartlyCompared
from helpers.numerics.divergence.saving import trace
from tests.numerics.small_models import Small
from tests.numerics.test_routing import CHOOSERS, WIDTH, Router, tilted
from tests.numerics.test_trace_files import Returns, X, fixed_model


@pytest.fixture
def saved(tmp_path):
    def save(model, *inputs, **options):
        return trace(model, *inputs, to=tmp_path / str(len(list(tmp_path.iterdir()))), **options)

    return save


def quietly(*arguments, **options):
    return first_divergence(*arguments, covered=lambda coverage: None, **options)


@pytest.mark.parametrize(
    ("architecture", "dtype", "seed"),
    [("GPT2", torch.float32, 0), ("Mamba2", torch.bfloat16, 1), ("Glm4Moe", torch.float16, 14)],
    ids=str,
)
def test_a_right_model_passes_and_a_bug_gets_the_live_report(saved, architecture, dtype, seed):
    small = Small(architecture, dtype, seed)  # the last one groups its tokens in another order
    trusted = saved(small.trusted, small.ids)
    assert quietly(trusted, saved(small.model, small.ids)) is None
    small.after(small.layer(), lambda y: y * 1.3)
    found = quietly(trusted, saved(small.model, small.ids))
    live = quietly(small.trusted, small.model, small.ids)
    assert found.maker == small.layer()
    assert str(found).splitlines()[:4] == str(live).splitlines()[:4]


def test_a_trace_from_another_process_says_how_its_environment_differs(saved, tmp_path):
    script = """
import sys, torch
from helpers.numerics.divergence.saving import trace
torch.manual_seed(0)
torch.set_num_threads(3)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU("tanh"), torch.nn.Linear(4, 2))
trace(model, torch.linspace(-1, 1, 12).reshape(3, 4) * 4, to=sys.argv[1])
assert "transformers" not in sys.modules
"""
    root, path = Path(__file__).parents[2], tmp_path / "theirs"
    subprocess.run([sys.executable, "-c", script, path], cwd=root, check=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 2)).eval()
    found = first_divergence(saved(model, X * 4), path)
    assert (found.module, found.agreed) == ("1", ("0",))
    assert found.environment["mode"] == ("eval", "train") and "torch" not in found.environment
    assert "environment: mode is eval in A, train in B" in str(found)


class Chain(nn.Module):
    """Its modules run in another order than their names, and one of them twice."""

    def __init__(self):
        super().__init__()
        self.a, self.z = nn.Linear(4, 4), nn.Linear(4, 4)
        self.between = 1.0

    def forward(self, x, mask=None, scale=1.0):
        x = self.z(self.a(self.z(x) * self.between))
        return {"y": x * scale if mask is None else x * mask}


def test_the_first_call_in_run_order_is_named(saved):
    good = Chain()
    bad, path = copy.deepcopy(good), saved(good, X)
    bad.z.register_forward_hook(lambda module, args, y: y if args[0].equal(X) else 2 * y)
    found = first_divergence(path, saved(bad, X))
    assert (found.module, found.call, found.agreed) == ("z", 1, ("a",))
    bad.between = 2.0
    found = first_divergence(path, saved(bad, X))
    assert (found.module, found.maker) == ("a", "")


def test_a_step_that_moved_into_a_module_is_no_bug_and_hides_none(saved):
    old = Chain()
    new, old.between = copy.deepcopy(old), 3.0
    new.z.register_forward_hook(lambda module, args, y: 3 * y if args[0].equal(X) else y)
    with pytest.warns(PartlyCompared, match="z, where a step has moved"):
        assert first_divergence(saved(old, X), saved(new, X)) is None
    new.a.weight.data *= 1.1
    found = first_divergence(saved(old, X), saved(new, X))
    assert found.module == "a" and "its own weights differ: a.weight" in found.notes


def test_an_error_that_a_later_module_undoes_is_still_named(saved):
    good = nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4))
    bad = copy.deepcopy(good)
    bad[0].register_forward_hook(lambda module, args, y: 2 * y)
    assert first_divergence(saved(good, X), saved(bad, X)).module == "0"


def test_different_inputs_are_flagged_whether_or_not_the_results_differ(saved):
    model = Chain()
    path = saved(model, X)
    assert first_divergence(path, saved(model, kwargs={"x": X})) is None
    found = first_divergence(path, saved(model, X + 1))
    assert found.maker is None and "root cause: the inputs, which differ" in str(found)
    assert first_divergence(path, saved(model, X[:2])).makers == ()
    found = first_divergence(path, saved(model, X, kwargs={"scale": 2.0}))
    assert found.coverage.inputs == ("input['scale']",) and "different inputs" in str(found)
    with pytest.warns(PartlyCompared, match=r"the inputs differ: input\['mask'\]"):
        assert first_divergence(path, saved(model, X, kwargs={"mask": torch.ones(4)})) is None


def test_agreement_in_nothing_that_matters_is_an_error(saved):
    with pytest.raises(ValueError, match="cannot be paired"):
        first_divergence(saved(Chain(), X), saved(Returns(lambda x: (x.long(), x.bool())), X))
    nan = saved(Returns(lambda x: x * torch.nan), X)
    with pytest.raises(ValueError, match="all NaN"):
        first_divergence(nan, nan)


class Cache:
    def __init__(self, keys):
        self.keys = keys


def test_a_cache_in_another_layout_is_compared_only_where_its_values_match(saved):
    old = saved(Returns(lambda x: {"y": x.exp(), "cache": ((x.T,),)}), X)
    same, other = (
        saved(Returns(lambda x, n=n: {"y": x.exp(), "cache": Cache(n * x.T)}), X) for n in (1, 2)
    )
    covered = []
    assert first_divergence(old, same, covered=covered.append) is None
    assert (covered[0].tensors, covered[0].skipped) == (2, ())
    with pytest.raises(ValueError, match="different values in every layout"):
        first_divergence(old, other)


LAYOUTS = {
    "transposed": lambda keys, values: [keys.transpose(1, 2), values.transpose(1, 2)],
    "flat": lambda keys, values: [keys.flatten(1), values.flatten(1)],
    "stacked": lambda keys, values: torch.stack([keys, values], dim=1),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_rearranged_cache_passes_only_with_the_right_values(saved, layout):
    def caching(layout, spoil=lambda values: values):
        cached = Returns(lambda x: (x.exp(), Cache(layout(x.sin(), spoil(x.cos())))))
        return saved(cached, x, sensitivity=False)

    x = torch.randn(2, 3, 4)
    old = caching(lambda keys, values: {"k": keys, "v": values})
    assert quietly(old, caching(layout)) is quietly(caching(layout), old) is None
    for spoil in (lambda v: v * torch.nan, lambda v: v * 1.01, lambda v: v.roll(1, 1)):
        for paths in permutations([old, caching(layout, spoil)]):
            with pytest.raises(ValueError, match=r"holds NaN|different values"):
                quietly(*paths)
            assert main(["compare", *map(str, paths)]) == 2


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.gates = Router(CHOOSERS["topk"]), nn.Parameter(torch.rand(4, WIDTH))

    def forward(self, x):
        return x * self.gates[self.router(x)[:, 0]]


def test_gradients_that_a_near_tie_changed_are_not_agreement(saved):
    right, x = Gated().half(), torch.randn(40, WIDTH).half()
    other = copy.deepcopy(right)
    right.router.tilt, other.router.tilt = 1e-4, -1e-4
    assert quietly(saved(right, x), saved(other, x)) is None
    with pytest.raises(ValueError, match="a near-tie changed the gradients"):
        quietly(saved(right, x, gradients=True), saved(other, x, gradients=True))


def test_a_result_whose_every_row_a_near_tie_changed_is_not_agreement(saved):
    right, x = Gated().half(), torch.randn(40, WIDTH).half()
    right.gates.data[1] = 1.2 * right.gates[0]
    x = x[right.router(x)[:, 0] < 2]
    other = copy.deepcopy(right)
    right.router.tilt, other.router.tilt = 1e-4, -1e-4
    with pytest.raises(ValueError, match="could hide any bug"):
        quietly(saved(right, x), saved(other, x))


@pytest.mark.parametrize("choose", ["topk", "argsort"])
@pytest.mark.parametrize(("tilt", "near"), [(1e-4, True), (0.05, False)])
def test_a_choice_is_judged_by_its_margin(saved, choose, tilt, near):
    (right, other), ids = tilted(CHOOSERS[choose], tilt), torch.arange(40)
    covered = []
    found = first_divergence(saved(right, ids), saved(other, ids), covered=covered.append)
    if near:
        assert found is None and "near-tie" in str(covered[0])
    else:
        assert found.maker == "router" and "more than a near-tie" in str(found)


def test_a_wrong_gradient_is_found_only_if_both_traces_hold_gradients(saved):
    good, bad = fixed_model(), fixed_model()
    bad[1] = Returns(lambda x: x.tanh().detach() + (x - x.detach()))
    path = saved(good, X, gradients=True)
    assert first_divergence(path, saved(good, X, gradients=True)) is None
    found = first_divergence(path, saved(bad, X, gradients=True))
    assert (found.module, found.backward) == ("1", True)
    with pytest.warns(PartlyCompared, match="backward pass, which only trace A has"):
        assert first_divergence(path, saved(bad, X)) is None


def test_exact_and_a_trace_without_sensitivity(saved):
    model = fixed_model()
    path = saved(model, X, sensitivity=False)
    half = saved(model.bfloat16(), X.bfloat16(), sensitivity=False)
    assert first_divergence(path, half) is None
    assert first_divergence(path, half, exact=True).module == "0"
    model[2].weight.data *= 1.5
    found = first_divergence(path, model, X.bfloat16())
    assert found.module == "2" and "rule of thumb" in str(found)


@pytest.mark.parametrize(
    ("architecture", "seed"), [("GPT2", 3), ("Glm4Moe", 100), ("Glm4Moe", 102)]
)
def test_a_scale_bug_of_3_percent_inside_a_bfloat16_model_is_found(saved, architecture, seed):
    small = Small(architecture, torch.bfloat16, seed)  # in the last two, a near-tie flips first
    trusted = saved(small.trusted, small.ids)
    assert quietly(trusted, saved(small.model, small.ids)) is None
    small.after(small.layer(), lambda y: y * 1.03)
    assert quietly(trusted, saved(small.model, small.ids)).maker == small.layer()


def test_an_inner_output_of_another_shape_counts_only_if_harm_follows(saved):
    def model(inner, outer):
        return saved(nn.Sequential(Returns(inner), Returns(outer)), X)

    old = model(lambda x: x.exp(), lambda x: x.sum(0))
    padded = model(lambda x: torch.cat([x.exp(), 0 * x]), lambda x: x.sum(0))
    with pytest.warns(PartlyCompared, match="0, whose shapes differ"):
        assert first_divergence(old, padded) is None
    assert quietly(old, model(lambda x: torch.cat([x, x]).exp(), lambda x: x.sum(0))).module == "0"
