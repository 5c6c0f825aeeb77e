"""first_divergence inside a module. The line that each test expects ends in `# bug`."""

import copy
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import first_divergence, trace
from helpers.numerics.divergence import op_graph, op_search
from tests.numerics.small_models import Small

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))


class Block(nn.Module):
    def __init__(self, code, wrong=False):
        super().__init__()
        torch.manual_seed(0)
        self.code, self.wrong = code, wrong
        self.up, self.down, self.relu = nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(inplace=True)
        self.gain = nn.Parameter(torch.randn(8))
        self.register_buffer("table", torch.rand(8))

    def forward(self, x):
        return self.code(self, x, self.wrong)


def planted(code, **options):
    assert first_divergence(Block(code), Block(code), X, **options) is None
    return first_divergence(Block(code), Block(code, wrong=True), X, **options)


def assert_blames(found, operation, words=""):
    assert found.operation == operation, found
    assert found.line.text.endswith("# bug") and found.line.file == __file__, found
    assert words in found.explanation and not found.candidates, found
    assert f"operation: {operation}" in str(found) and found.line.text in str(found)


def constant(m, x, wrong):
    h = (x * 2 + 1).tanh()
    h = h * (2 if wrong else 3)  # bug
    return (h * 2 + 1).tanh() * h


def operator(m, x, wrong):
    h = x * 2
    h = h.sigmoid() if wrong else h.tanh()  # bug
    return h.sigmoid() + x


def extra(m, x, wrong):
    h = x * 2
    h = h.abs() if wrong else h  # bug
    return h.sin()


def missing(m, x, wrong):
    h = x if wrong else x / 4
    return h.softmax(-1)  # bug


def operand(m, x, wrong):
    h = m.up(x)
    return m.down(h) + (h if wrong else x)  # bug


def axis(m, x, wrong):
    h = x.softmax(0 if wrong else 1)  # bug
    return h.sum(-1 if wrong else 1, keepdim=True) * x


def rewritten_before(m, x, wrong):
    h = x * x.sigmoid() if wrong else F.silu(x)
    h = h / (3 if wrong else 2)  # bug
    return h.cos()


def rewritten_after(m, x, wrong):
    h = x / (3 if wrong else 2)  # bug
    return h / (1 + (-h).exp()) if wrong else F.silu(h)


def harmless_beside(m, x, wrong):
    unused = x * (5 if wrong else 7)
    shifted = (x - (9 if wrong else 0)).softmax(-1)
    return shifted * (2 if wrong else 1.5) + 0 * unused  # bug


def applied_twice(m, x, wrong):
    h = x * x.cos() * m.gain
    h = h * m.gain if wrong else h  # bug
    return h.sin()


def zeroed_branch(m, x, wrong):
    branch = x.cos() * (0 if wrong else 2)  # bug
    return x + branch


def rounding_cast(m, x, wrong):
    h = x * 2
    h = h.bfloat16() if wrong else h  # bug
    return h.float().sin()


def overflowing_cast(m, x, wrong):
    h = x * 1e5
    h = h.half() if wrong else h  # bug
    return h.float() / 1e5


def between_submodules(m, x, wrong):
    h = m.up(x).tanh()
    h = h * (2 if wrong else 3)  # bug
    return m.down(h)


def in_place(m, x, wrong):
    h = x.mul_(2) if wrong else x.mul(2)  # bug
    return h.sin() + x


def in_place_submodule(m, x, wrong):
    h = m.relu(x if wrong else x.clone())  # bug
    return h + x


def through_a_view(m, x, wrong):
    out = torch.empty_like(x)
    out[:, :4] = x[:, 4:] * 2
    out[:, 4:] = x[:, :4]
    out[:, 4:].mul_(2 if wrong else 3)  # bug
    return out.sin()


def tiny_constant(m, x, wrong):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * (variance + (1e-9 if wrong else 0.1)).rsqrt()  # bug


def by_numpy(m, x, wrong):
    h = x + 1
    array = h.numpy()
    np.multiply(array, 2 if wrong else 3, out=array)  # bug
    del array
    return h.sin()


FORWARD = [
    (constant, "aten.mul", "other is 2, and in model A 3"),
    (operator, "aten.sigmoid", "model A has aten.tanh in its place"),
    (extra, "aten.abs", "extra operation"),
    (missing, "aten.div", "missing operation"),
    (operand, "aten.add", "the output of up, where model A has its input[0]"),
    (axis, "aten._softmax", "dim is 0"),
    (rewritten_before, "aten.div", "other is 3"),
    (rewritten_after, "aten.div", "other is 3"),
    (harmless_beside, "aten.mul", "other is 2"),
    (applied_twice, "aten.mul", "extra operation"),
    (zeroed_branch, "aten.mul", "other is 0"),
    (rounding_cast, "aten._to_copy", "float32 to bfloat16 rounds"),
    (overflowing_cast, "aten._to_copy", "float32 to float16 overflows"),
    (between_submodules, "aten.mul", "other is 2"),
    (in_place, "aten.mul_", "overwrites"),
    (in_place_submodule, "aten.relu_", "overwrites"),
    (through_a_view, "aten.mul_", "other is 2"),
    (tiny_constant, "aten.add", "other is 1e-09"),
    (by_numpy, op_graph.UNSEEN, "writes values"),
]


@pytest.mark.parametrize(("code", "operation", "words"), FORWARD)
def test_a_planted_operation_is_named_with_its_line(code, operation, words):
    tracer = sys.gettrace()
    found = planted(code)
    assert_blames(found, operation, words)
    assert found.stage is None and sys.gettrace() is tracer


def test_a_missing_operation_is_also_shown_in_model_a():
    assert planted(missing).line_a.text == "h = x if wrong else x / 4"


def test_a_rewrite_alone_is_no_divergence():
    def code(m, x, wrong):
        return x / (1 + (-x).exp()) if wrong else F.silu(x)

    assert planted(code) is None


def inside_a_rewrite(m, x, wrong):
    h = x.cos()
    if not wrong:
        return F.silu(h).sin()
    below = 1.1 + (-h).exp()  # bug
    h = h / below
    return h.sin()


def two_bugs(m, x, wrong):
    h = x.cos()
    h = h * (2 if wrong else 3)  # bug
    h = h + (2 if wrong else 3)
    return h.sin()


def rearranged(m, x, wrong):
    h = x.cos()
    h = h * (m.table if wrong else m.gain)
    h = h * (x if wrong else m.table)  # bug
    return h.sin()


@pytest.mark.parametrize("code", [inside_a_rewrite, two_bugs, rearranged])
def test_where_no_single_operation_is_proven_it_lists_those_that_may_be(code):
    found = planted(code)
    assert found.operation is None and found.line is None and "one of several" in str(found)
    assert any(line.text.endswith("# bug") for _, line in found.candidates)
    assert not {"aten.cos", "aten.sin"} & {name for name, _ in found.candidates}


@pytest.mark.parametrize(
    ("stored", "operation", "kind"),
    [("gain", "aten.mul", "weight"), ("table", "aten.sub", "buffer")],
)
def test_another_weight_or_buffer_is_named_where_it_is_used(stored, operation, kind):
    def code(m, x, wrong):
        return x * m.gain - m.table[None]  # bug

    b = Block(code)
    getattr(b, stored).data += 1
    assert_blames(first_divergence(Block(code), b, X), operation, f"the {kind} {stored} differs")


def test_pytorchs_own_modules_have_no_line_of_their_own():
    a = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    found = first_divergence(a, nn.Sequential(a[0], nn.Sigmoid()), X)
    assert (found.operation, found.line) == ("aten.sigmoid", None)


def test_the_call_that_is_wrong_is_the_one_that_is_watched():
    def inner(m, x, wrong):
        if len(x) == 4:
            return x * 2
        return x * (5 if wrong else 2)  # bug

    def outer(m, x, wrong):
        return m.inner(m.inner(x)[:2])

    a, b = Block(outer), Block(outer)
    a.inner, b.inner = Block(inner), Block(inner, wrong=True)
    found = first_divergence(a, b, X)
    assert (found.module, found.call) == ("inner", 1)
    assert_blames(found, "aten.mul")


def test_models_of_two_dtypes():
    def squares(m, x, wrong):
        h = x * 300
        h = h.pow(2)  # bug
        return h.mean(-1)

    def positions(m, x, wrong):
        steps = torch.arange(3001.0, 3005)[:, None]
        steps = steps.to(x.dtype)  # bug
        return steps.float().cos() * x

    a = Block(between_submodules)
    assert first_divergence(a, Block(between_submodules).bfloat16(), X) is None
    assert_blames(first_divergence(a, Block(between_submodules, True).bfloat16(), X), "aten.mul")
    found = first_divergence(Block(squares), Block(squares).half(), X)
    assert_blames(found, "aten.pow", "float16, where model A has float32, and overflows")
    found = first_divergence(Block(positions), Block(positions).bfloat16(), X)
    assert_blames(found, "aten._to_copy", "until aten.cos")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        doubled = ctx.saved_tensors[0] * ctx.slope  # bug
        return gradient * doubled, None


def custom_function(m, x, wrong):
    return m.down(Square.apply(m.up(x), 3 if wrong else 2).sin())


def custom_against_autograd(m, x, wrong):
    return (Square.apply(x, 3) if wrong else x**2).sin()


def detached(m, x, wrong):
    variance = x.pow(2).mean(-1, keepdim=True)
    variance = variance.detach() if wrong else variance  # bug
    return x * variance.rsqrt()


def detached_submodule(m, x, wrong):
    h = m.up(x)
    h = h.detach() if wrong else h  # bug
    return h + x


def without_gradients(m, x, wrong):
    with torch.set_grad_enabled(not wrong):
        gain = m.gain.exp()  # bug
    return x * gain


def saved_and_overwritten(m, x, wrong):
    h = x * 2
    out = h.sin()
    h.data.add_(1) if wrong else None  # bug
    return out


BACKWARD = [
    (custom_function, "aten.mul", "backward of the autograd Function Square, which is applied"),
    (custom_against_autograd, "aten.mul", "backward of the autograd Function Square"),
    (detached, "aten.detach", "model B stops a gradient"),
    (detached_submodule, "aten.detach", "model B stops a gradient"),
    (without_gradients, "aten.exp", "under no_grad"),
    (saved_and_overwritten, "aten.add_", "overwrites"),
]


@pytest.mark.parametrize(("code", "operation", "words"), BACKWARD)
def test_a_bug_in_the_backward_pass(code, operation, words):
    found = planted(code, gradients=True)
    assert found.backward and not torch.is_anomaly_enabled()
    assert_blames(found, operation, words)


def test_a_built_in_backward_points_at_its_forward_line():
    def code(m, x, wrong):
        h = x - x.detach() + x.detach().round()  # some are exactly zero
        h = h.clamp(min=0) if wrong else h.relu()  # bug
        return h + 1

    found = planted(code, gradients=True)
    assert found.line.text.endswith("# bug") and "ClampBackward" in found.explanation


def test_a_detach_stays_a_candidate_beside_an_operation_that_only_model_b_has():
    def code(m, x, wrong):
        h = x.detach() if wrong else x  # bug
        return h.sin() + 0 * x if wrong else h.sin()

    found = planted(code, gradients=True)
    assert dict(found.candidates)["aten.detach"].text.endswith("# bug")


def test_a_hook_that_changes_a_gradient():
    b = Block(between_submodules)
    b.up.weight.register_hook(lambda gradient: gradient / 2)  # bug
    found = first_divergence(Block(between_submodules), b, X, gradients=True)
    assert_blames(found, "aten.div", "such as a hook")


def test_a_backward_that_overwrites_a_gradient_which_another_branch_needs():
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, wrong):
            ctx.wrong = wrong
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient.mul_(2) if ctx.wrong else gradient * 2, None  # bug

    a, b = (Block(lambda m, x, wrong: (h := m.up(x)) + m.inner(h)) for _ in "ab")
    a.inner, b.inner = (Block(lambda m, x, w: Doubles.apply(x, w), w) for w in (False, True))
    assert_blames(first_divergence(a, b, X, gradients=True), "aten.mul_", "overwrites")


def test_a_write_to_a_returned_cache():
    def overwrite(module, args, result):
        result.past_key_values.layers[1].keys.mul_(2)  # bug

    small = Small("Llama", torch.float32, seed=0)
    small.model.register_forward_hook(overwrite)
    assert_blames(first_divergence(small.trusted, small.model, small.ids), "aten.mul_")


def test_a_module_that_overwrites_what_another_has_saved():
    def overwrite(m, x, wrong):
        out = x * 2
        x.data.zero_() if wrong else None  # bug
        return out

    a, b = (nn.Sequential(nn.Tanh(), Block(overwrite, wrong)) for wrong in (False, True))
    found = first_divergence(a, b, X, gradients=True)
    assert found.maker == "1"
    assert_blames(found, "aten.zero_", "overwrites")


def test_a_triton_kernel_is_named_at_its_launch_and_only_for_its_own_bug(monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setitem(globals(), "tl", tl := triton.language)

    @triton.jit
    def triple(source, target):
        places = tl.arange(0, 32)
        tl.store(target + places, tl.load(source + places) * 3)

    def launching(m, x, wrong):
        h = x + m.shift
        out = torch.empty_like(h)
        triple[(1,)](h, out)  # bug
        return out.sin()

    def against(factor, shift):
        a, b = Block(lambda m, x, wrong: ((x + 1) * factor).sin()), Block(launching)
        b.shift = shift
        return first_divergence(a, b, X)

    assert against(3, shift=1) is None
    assert_blames(against(2, shift=1), "Triton kernel triple", "no PyTorch operator")
    assert against(3, shift=2).line.text == "h = x + m.shift"


def test_code_without_a_source_file_has_a_number_and_no_text():
    space = {}
    exec("def code(m, x, wrong):\n    return x * (2 + wrong)", space)
    found = planted(space["code"])
    assert found.line == ("<string>", 2, "", "code") and "not available" in str(found)


@pytest.mark.parametrize("port", ["the same", "bfloat16", "sdpa"])
def test_a_wrong_scale_in_llama_is_placed_in_the_librarys_source(port):
    small = Small("Llama", torch.float32, seed=0)
    a, b = small.trusted, copy.deepcopy(small.trusted)
    b = b.bfloat16() if port == "bfloat16" else b
    b.set_attn_implementation("sdpa" if port == "sdpa" else "eager")
    assert first_divergence(a, b, small.ids, covered=id) is None
    b.model.layers[1].self_attn.scaling *= 2
    found = first_divergence(a, b, small.ids)
    assert found.maker == "model.layers.1.self_attn" and "transformers" in found.line.file
    if port == "sdpa":
        assert "scaled_dot_product" in found.operation and "scaled_dot_product" in found.line.text
    else:
        assert found.operation == "aten.mul" and found.line.text.endswith("* scaling")


def test_saved_traces_say_that_they_have_no_operations(tmp_path):
    trace(Block(constant), X, to=tmp_path / "a")
    found = first_divergence(tmp_path / "a", Block(constant, wrong=True), X)
    assert found.operation is None and "a saved trace holds no operations" in str(found)


def test_runs_on_other_inputs_name_no_operation():
    model = Block(lambda m, x, wrong: x - x.mean(0))
    found = first_divergence(model, model, X[:2], inputs_b=X, select=lambda y: y[:2])
    assert found.operation is None and "inputs differ" in found.explanation


def test_a_bug_that_does_not_repeat_names_no_operation():
    calls = []

    def code(m, x, wrong):
        calls.append(wrong)
        return x * (3 if wrong and calls.count(True) == 1 else 2)

    found = planted(code)
    assert found.operation is None and found.explanation == op_search.NOT_REPRODUCED


def test_the_verdict_stands_when_the_call_is_too_large_to_keep(monkeypatch):
    whole = planted(constant)
    monkeypatch.setattr(op_graph, "MAX_BYTES", 3 * X.nbytes)
    found = planted(constant)
    assert found.operation is None and "use shorter inputs" in found.explanation
    assert (found.module, found.maker, found.layers) == (whole.module, whole.maker, whole.layers)


def test_watching_leaves_the_model_and_the_random_state_as_one_call_does():
    def code(m, x, wrong):
        m.table += 1
        return F.dropout(x) * (2 + wrong) + m.table  # bug

    a, b = Block(code), Block(code, wrong=True)
    table, state = b.table.clone(), torch.get_rng_state()
    assert_blames(first_divergence(a, b, X), "aten.mul")
    assert torch.equal(b.table, table + 1) and torch.equal(torch.get_rng_state(), state)


def test_a_patched_run_that_crashes_leaves_its_reason():
    def code(m, x, wrong):
        h = x * (2 if wrong else 3)
        assert not wrong or torch.equal(h, x + x), "h was replaced"
        return h + (2 if wrong else 3)

    found = planted(code)
    assert found.candidates and any("h was replaced" in note for note in found.notes)
