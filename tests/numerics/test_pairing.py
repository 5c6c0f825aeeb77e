"""`first_divergence` compares what belongs together, and says what it could not."""

import copy
import warnings
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from torch import nn

from helpers import first_divergence
from helpers.numerics.divergence.coverage import PartlyCompared
from tests.numerics.small_models import Small

pytestmark = pytest.mark.filterwarnings("ignore::helpers.PartlyCompared")
IDS = torch.arange(6)[None]


def returning(model, shape):
    model = copy.deepcopy(model)
    model.register_forward_hook(lambda module, args, y: shape(y))
    return model


SHAPES = {
    "tensor": lambda y: y,
    "tuple": lambda y: (y,),
    "with more": lambda y: (y.sum(), y, None),
    "mapping": lambda y: {"logits": y},
    "array": lambda y: y.detach().numpy(),
}


@pytest.mark.parametrize("ours", SHAPES)
@pytest.mark.parametrize("theirs", SHAPES)
def test_results_are_compared_however_they_are_packed(ours, theirs):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    a, gradients = returning(model, SHAPES[ours]), "array" not in (ours, theirs)
    assert first_divergence(a, returning(model, SHAPES[theirs]), x, gradients=gradients) is None
    assert first_divergence(a, returning(model, lambda y: SHAPES[theirs](2 * y)), x).maker == ""


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (lambda y: {"other": y[:1], "more": y[:2]}, {}, "cannot be paired"),
        (lambda y: "text", {}, "cannot be paired|no values in common"),
        (lambda y: y, {"select": lambda y: y[:0]}, "no values in common"),
    ],
)
def test_a_result_that_was_not_compared_is_an_error(shape, options, message):
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(ValueError, match=message):
        first_divergence(model, returning(model, shape), torch.randn(4, 8), **options)


def test_nan_in_both_models_is_not_agreement():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    with pytest.raises(ValueError, match="all NaN"):
        first_divergence(model, model, x * torch.nan)
    x[0] = torch.nan
    with pytest.warns(PartlyCompared, match="8 values of the result, where model A has NaN"):
        assert first_divergence(model, model, x) is None


def port(names, activation=None, dtype=torch.float32, buggy=1):
    """Two blocks. `names` are those of the list, of a block's three parts and of the head."""
    torch.manual_seed(0)
    blocks = nn.Sequential()
    for number in range(2):
        act = activation if activation and number == buggy else nn.SiLU()
        parts = [nn.Linear(8, 16), act, nn.Linear(16, 8)]
        blocks.append(nn.Sequential(OrderedDict(zip(names[1:4], parts, strict=True))))
    parts = {"embed": nn.Embedding(20, 8), names[0]: blocks, names[4]: nn.Linear(8, 20)}
    return nn.Sequential(OrderedDict(parts)).to(dtype)


OURS, THEIRS = ["layers", "up", "act", "down", "head"], ["h", "w1", "gate", "w2", "output"]
NAMES = {"layers": "h", "head": "output"}
NAMES |= {f"layers.*.{old}": f"h.*.{new}" for old, new in zip(OURS[1:4], THEIRS[1:4], strict=True)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("names", [None, NAMES, {new: old for old, new in NAMES.items()}])
@pytest.mark.parametrize("buggy", [0, 1])
def test_a_port_is_paired_by_names_or_by_values(names, dtype, buggy):
    seen, right = [], port(THEIRS, dtype=dtype)
    options = dict(names=names, gradients=True, covered=seen.append)
    assert first_divergence(port(OURS), right, IDS, **options) is None
    assert seen[0].modules == seen[0].called and not seen[0].skipped
    assert bool(seen[0].by_value) == (names is None)
    found = first_divergence(port(OURS), port(THEIRS, nn.Tanh(), dtype, buggy), IDS, names=names)
    assert (found.maker, found.module_b) == (f"layers.{buggy}.act", f"h.{buggy}.gate")


def test_a_port_that_orders_its_channels_otherwise_is_right():
    b, order = port(THEIRS), torch.randperm(16)
    block = b.h[0]
    block.w1.weight.data, block.w1.bias.data = block.w1.weight[order], block.w1.bias[order]
    block.w2.weight.data = block.w2.weight[:, order]
    with pytest.warns(PartlyCompared, match="model A's modules layers.0.up, layers.0.act"):
        assert first_divergence(port(OURS), b, IDS) is None
    b.h[1].w2.bias.data += 1
    assert first_divergence(port(OURS), b, IDS).maker == "layers.1.down"


@pytest.mark.parametrize(
    ("names", "message"),
    [({"leyers": "h"}, "model_a has no module"), ({"layers.*": "h"}, "as many")],
)
def test_a_name_that_fits_nothing_is_refused(names, message):
    with pytest.raises(ValueError, match=message):
        first_divergence(port(OURS), port(THEIRS), IDS, names=names)


def test_a_weight_that_is_stored_transposed_has_its_gradient_compared():
    class Turned(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.matrix = nn.Parameter(linear.weight.detach().T.clone())

        def forward(self, x):
            return x @ self.matrix

    a, x = nn.Sequential(OrderedDict(fc=nn.Linear(8, 8, bias=False))), torch.randn(4, 8)
    b = nn.Sequential(OrderedDict(dense=Turned(a.fc)))
    assert first_divergence(a, b, x, gradients=True) is None
    b.dense.matrix.register_hook(lambda gradient: 2 * gradient)
    assert first_divergence(a, b, x, gradients=True).output == "weight"


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], r=2))


WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "PEFT": with_lora,
    "PEFT in DataParallel": lambda model: nn.DataParallel(with_lora(model)),
    "a module of one's own": nn.Sequential,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_is_seen_through_on_either_side(wrap):
    small, name = Small("Llama", torch.float32, 0), "model.layers.1.self_attn.q_proj"
    wrapped, seen = wrap(small.model), []
    assert first_divergence(small.trusted, wrapped, small.ids, covered=seen.append) is None
    assert seen[0].modules == seen[0].called and not seen[0].by_value
    small.trusted.get_submodule(name).weight.data *= 1.1
    assert first_divergence(small.trusted, wrapped, small.ids).makers == (name,)
    assert first_divergence(wrapped, small.trusted, small.ids).module_b == name


def test_a_trained_adapter_is_named_by_the_layer_that_it_changes():
    small = Small("Llama", torch.float32, 0)
    adapted = with_lora(small.model)
    small.model.model.layers[1].self_attn.q_proj.lora_B["default"].weight.data += 0.1
    found = first_divergence(small.trusted, adapted, small.ids)
    assert found.makers == ("model.layers.1.self_attn.q_proj",)


def test_a_cache_in_the_result_is_compared():
    small = Small("Llama", torch.float32, 0)

    def spoil(module, args, result):
        result.past_key_values.layers[1].keys.mul_(2)

    small.model.register_forward_hook(spoil)
    assert first_divergence(small.trusted, small.model, small.ids).output.endswith("[1].keys")


class Scale(nn.Module):
    def __init__(self, cut=""):
        super().__init__()
        self.cut, self.weight = cut, nn.Parameter(torch.linspace(1, 2, 8))

    def forward(self, x, angle):
        values = {"x": x, "angle": angle, "weight": self.weight}
        values = [v.detach() if self.cut in (name, "all") else v for name, v in values.items()]
        return values[0] * values[1] * values[2]


@pytest.mark.parametrize("cut", ["x", "angle", "weight", "all", "frozen"])
def test_a_gradient_that_one_side_lacks_is_a_divergence(cut):
    right, wrong, inputs = Scale(), Scale(cut), torch.randn(2, 4, 8)
    wrong.requires_grad_(cut != "frozen")
    assert "model B gives no gradient" in str(
        first_divergence(right, wrong, *inputs, gradients=True)
    )
    assert "model A gives no gradient" in str(
        first_divergence(wrong, right, *inputs, gradients=True)
    )


def test_an_input_that_is_not_marked_may_be_a_constant():
    x, angle = torch.randn(4, 8, requires_grad=True), torch.randn(4, 8)
    assert first_divergence(Scale(), Scale("angle"), x, angle, gradients=True) is None
    assert first_divergence(Scale(), Scale("x"), x, angle, gradients=True).output == "input[0]"
    with pytest.raises(ValueError, match="the loss must be one number that depends"):
        first_divergence(Scale("all"), Scale("all"), x, angle, gradients=True)


def test_full_agreement_gives_no_warning():
    small = Small("GPT2", torch.float32, 0)
    with warnings.catch_warnings(action="error", category=PartlyCompared):
        assert first_divergence(small.model, small.model, small.ids, gradients=True) is None


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_result_that_is_mostly_not_finite_is_not_agreement(value):
    model = returning(nn.Linear(8, 8), lambda y: y.index_fill(0, torch.arange(3), value))
    with pytest.raises(ValueError, match="mostly NaN or infinity"):
        first_divergence(model, model, torch.randn(4, 8))


def test_nan_gradients_in_both_models_are_not_agreement():
    model = returning(nn.Linear(8, 8), lambda y: (0 * y).sqrt())
    with pytest.raises(ValueError, match=r"the gradient of .* is mostly NaN"):
        first_divergence(model, model, torch.randn(4, 8), gradients=True)


def test_a_live_cache_of_another_shape_must_hold_the_same_values():
    def caching(store):
        return returning(model, lambda y: (y, SimpleNamespace(keys=store(y))))

    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    assert first_divergence(caching(torch.exp), caching(lambda y: y.exp().T), x) is None
    with pytest.raises(ValueError, match="different values in every layout"):
        first_divergence(caching(torch.exp), caching(lambda y: y.exp()[1:]), x)


def test_an_integer_dtype_is_refused():
    with pytest.raises(ValueError, match="floating-point"):
        first_divergence(nn.Tanh(), nn.Tanh(), torch.ones(2), dtype=torch.int8)


class Remembering(nn.Module):
    def __init__(self, scale):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.scale = nn.Linear(8, 8), scale
        self.cache, self.state = [], SimpleNamespace(calls=np.zeros(1), total={"y": torch.zeros(8)})

    def forward(self, x):
        self.cache.append(self.layer(x))
        self.state.calls += 1
        self.state.total["y"] += 1
        return (torch.cat(self.cache).mean(0) + self.state.total["y"]) * self.scale


def test_state_inside_containers_is_left_as_one_call_leaves_it():
    a, b = Remembering(1), Remembering(2)
    found = first_divergence(a, b, torch.randn(4, 8))
    assert (found.maker, found.operation) == ("", "aten.mul")
    for model in (a, b):
        assert len(model.cache) == model.state.calls == model.state.total["y"][0] == 1
