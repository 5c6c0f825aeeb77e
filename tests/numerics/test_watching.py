"""What happens in a plain run happens under `first_divergence` too, and nothing else does."""

import copy

import pytest
import torch
from torch import nn

from helpers import PartlyCompared, first_divergence
from helpers.numerics.trace.record import ModelProgram, record
from helpers.numerics.trace.store import TensorStore


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def ignores_strides(x):
    return x.as_strided(x.shape, (x.shape[1], 1)) * 2


VIEWS = {
    "sliced": lambda fused: fused[:, :8],
    "stepped": lambda fused: fused[::2],
    "transposed": lambda fused: fused.T,
    "broadcast": lambda fused: fused[0].expand(4, 24),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("gradients", [False, True])
def test_a_stride_bug_shows_at_an_input_and_between_modules(view, gradients):
    x, right, wrong = torch.randn(4, 24), Apply(lambda x: x * 2), Apply(ignores_strides)
    assert first_divergence(right, wrong, x, gradients=gradients) is None
    assert first_divergence(right, wrong, view(x), gradients=gradients).maker == ""
    linear = nn.Linear(24, 24)
    a = nn.Sequential(linear, Apply(view), right)
    b = nn.Sequential(copy.deepcopy(linear).half(), Apply(view), wrong)
    assert first_divergence(a, b, x, gradients=gradients).makers == ("2",)


def test_inputs_keep_their_offset_their_sharing_and_their_strides_in_another_dtype():
    seen = []

    def spy(q, k, again):
        shared = q.untyped_storage().data_ptr() == k.untyped_storage().data_ptr()
        seen.append((q.stride(), k.storage_offset(), shared, again is q))
        return q + k

    a, fused = Apply(spy), torch.randn(4, 16)
    a.weight = nn.Parameter(torch.ones(1))
    q, k = fused.chunk(2, dim=1)
    assert first_divergence(a, copy.deepcopy(a).double(), q, k, q) is None
    assert set(seen) == {((16, 1), 8, True, True)}


class ReusesItsInput(torch.autograd.Function):
    """A loss that stores its gradient over its input, unseen by autograd."""

    @staticmethod
    def forward(context, x):
        loss = x.square().sum()
        context.save_for_backward(x.data.mul_(2))
        return loss

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


@pytest.mark.parametrize(("before", "harmed"), [(nn.Tanh(), True), (Apply(lambda x: 2 * x), False)])
def test_a_saved_tensor_that_is_overwritten_is_blamed_on_the_writer(before, harmed):
    a = nn.Sequential(nn.Linear(8, 8), before, Apply(lambda x: x.square().sum()))
    b, x = (
        nn.Sequential(copy.deepcopy(a[0]), before, Apply(ReusesItsInput.apply)),
        torch.randn(4, 8),
    )
    plain = [torch.autograd.grad(model(x), model[0].weight)[0] for model in (a, b)]
    assert torch.allclose(*plain) != harmed
    traced = record(ModelProgram(b, (x,), loss=lambda loss: loss), TensorStore())
    assert torch.equal(traced.outputs["0", 0, True]["weight"].load(), plain[1])
    found = first_divergence(a, b, x, gradients=True)
    assert (found.maker == "2" and "unseen by autograd" in str(found)) if harmed else found is None


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.inner = nn.Linear(8, 8), inner

    def forward(self, x):
        x = self.up(x)
        return self.inner(x) + x


def test_a_change_in_place_counts_only_where_it_does_harm():
    a, x = Residual(nn.ReLU()), torch.randn(4, 8)
    b = copy.deepcopy(a)
    b.inner.inplace = True
    assert "inner overwrites its input" in str(first_divergence(a, b, x))
    a, b = (nn.Sequential(model.up, model.inner) for model in (a, b))
    assert first_divergence(a, b, x, gradients=True) is None


def test_a_backward_pass_that_overwrites_a_shared_gradient_is_found():
    class Doubles(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, gradient: gradient.mul_(2))

    a, x = Residual(Apply(lambda x: 2 * x)), torch.randn(4, 8)
    b = copy.deepcopy(a)
    b.inner = Apply(Doubles.apply)
    assert first_divergence(a, b, x, gradients=True).backward


def test_a_model_is_left_as_one_plain_call_leaves_it():
    a, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(4, 8)
    b = copy.deepcopy(a)
    b[0].weight.data += torch.randn(8, 8)
    once = [copy.deepcopy(model) for model in (a, b)]
    state = torch.get_rng_state()
    assert first_divergence(a, b, x, gradients=True).maker == "0"
    for model, twin in zip((a, b), once, strict=True):
        twin(x)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_bug_of_the_first_call_alone_is_found_after_rounding():
    first = [1.5]
    a = nn.Sequential(nn.Linear(8, 8), Apply(lambda x: x + 0))
    b = nn.Sequential(copy.deepcopy(a[0]).half(), Apply(lambda x: x * (first or [1]).pop()))
    assert "did not happen again" in str(first_divergence(a, b, torch.randn(4, 8)))


def doubling_backend(graph, inputs):
    return lambda *args: [2 * output for output in graph(*args)]


def as_wrapper(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def its_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


@pytest.mark.parametrize("compiled", [as_wrapper, in_place, its_forward])
@pytest.mark.parametrize("part", ["whole", "block"])
def test_a_compiled_model_is_run_compiled_and_also_seen_into(compiled, part):
    a, x = Residual(Residual(nn.Tanh())), torch.randn(4, 8)

    def twin(backend, scale=1):
        torch.compiler.reset()
        b = copy.deepcopy(a)
        b.inner.up.weight.data *= scale
        if part == "block":
            b.inner = compiled(b.inner, backend)
        b = compiled(b, backend) if part == "whole" else b
        b(x)  # compiled before any hook is there
        return b

    assert first_divergence(a, twin("eager"), x) is None
    assert first_divergence(a, twin("eager", scale=2), x).maker == "inner.up"
    b = twin(doubling_backend)
    before = b(x)
    assert "only when compiled" in str(first_divergence(a, b, x))
    assert torch.equal(b(x), before)


def test_pytorchs_fused_encoder_layer_still_runs(monkeypatch):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    a, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    b, padding = (
        copy.deepcopy(a),
        {"src_key_padding_mask": torch.arange(5) > torch.tensor([[4], [2]])},
    )
    assert first_divergence(a, b, x, kwargs=padding) is None
    b.layers[1].linear1.weight.data *= 2
    assert first_divergence(a, b, x).maker == "layers.1.linear1"
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda x, *rest: 0 * x)
    b = copy.deepcopy(a)
    for one in b.layers:
        one.activation_relu_or_gelu = 0  # which keeps it off the fused path
    assert "compiled or fused" in str(first_divergence(b, a, x))


def test_state_that_cannot_be_restored_excuses_no_bug():
    def counting(scale):
        calls = []
        return nn.Sequential(Apply(lambda x: calls.append(1) or scale * len(calls) ** 3 * x))

    x = torch.randn(4, 8)
    assert first_divergence(counting(1), counting(1 + 1e-7), x) is None
    assert first_divergence(counting(1), counting(1.3), x).module == "0"


@pytest.mark.parametrize("in_place", [True, False])
def test_a_gradient_that_is_overwritten_on_its_way_to_the_models_own_input(in_place):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: grad.mul_(2) if in_place else 2 * grad)

    class Residual(nn.Module):
        def __init__(self, branch):
            super().__init__()
            self.branch = branch

        def forward(self, x):
            return (x + self.branch(x)).sin()

    models = Residual(lambda x: 2 * x), Residual(Double.apply)
    found = first_divergence(*models, torch.randn(2, 4), gradients=True)
    assert (found is not None and found.backward) == in_place


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_overwritten_gradient_is_found_after_rounding_too(dtype):
    class Doubles(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, gradient: gradient.mul_(2))

    a, x = Residual(Apply(lambda x: 2 * x)), torch.randn(4, 8)
    b = copy.deepcopy(a).to(dtype)
    assert first_divergence(a, b, x, gradients=True) is None
    b.inner = Apply(Doubles.apply)
    assert first_divergence(a, b, x, gradients=True).backward


def test_a_pass_that_no_rerun_confirms_is_listed_as_such():
    def model(*factors):
        return nn.Sequential(*(Apply(lambda x, f=f: x * (1 + f * x.sign())) for f in factors))

    x, options = torch.randn(4, 8), dict(select=lambda y: 2 * y, dtype=torch.bfloat16)
    with pytest.warns(PartlyCompared, match="rule of thumb: could not isolate .* select does more"):
        assert first_divergence(model(0, 0), model(0.015, 0.015), x, **options) is None
    assert first_divergence(model(0, 0), model(0.015, 0.1), x, **options).module == "1"
