"""first_divergence between eager and compiled models. The expected line ends in `# bug`."""

import copy

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list as compiled_versions

from helpers import first_divergence
from helpers.numerics.divergence import compile_stages

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def nothing_compiled():
    """Without vector instructions and their headers, a kernel is built much sooner."""
    torch.compiler.reset()
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    with torch._inductor.config.patch(quick):
        yield
    torch.compiler.reset()


class Wave(nn.Module):
    def __init__(self, scale=2):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        h = x * self.scale
        h = nn.functional.hardswish(h)  # bug
        return h.sin()


def doubling(graph, inputs):
    return lambda *args: [2 * output for output in graph(*args)]


def as_wrapper(model, **options):
    return torch.compile(model, **options)


def in_place(model, **options):
    model.compile(**options)
    return model


def its_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


@pytest.mark.parametrize("compiled", [as_wrapper, in_place, its_forward])
def test_a_custom_backend_is_blamed_and_the_compiled_model_is_left_alone(compiled):
    a = nn.Sequential(nn.Tanh(), Wave())
    assert first_divergence(a, nn.Sequential(a[0], compiled(Wave(), backend="eager")), X) is None
    b = nn.Sequential(a[0], compiled(Wave(), backend=doubling, fullgraph=True))
    with torch.no_grad():
        before, code = b(X), Wave.forward.__code__
    versions = len(compiled_versions(code))
    found = first_divergence(a, b, X)
    assert (found.stage, found.operation) == ("backend", None)
    assert "stage: backend" in str(found) and "doubling" in str(found)
    assert Wave.forward.__code__ is code and len(compiled_versions(code)) == versions
    with torch.compiler.set_stance("fail_on_recompile"), torch.no_grad():
        assert torch.equal(b(X), before)
    assert first_divergence(b, a, X).stage == "backend"


def test_a_bug_that_is_there_uncompiled_is_no_stages():
    a, b = nn.Sequential(Wave()), torch.compile(nn.Sequential(Wave(3)), backend="eager")
    found = first_divergence(a, b, X)
    assert (found.stage, found.operation) == ("none", "aten.mul")
    assert first_divergence(a, nn.Sequential(Wave(3)), X).stage is None


def test_dynamo_is_blamed_for_code_that_it_captures_otherwise():
    class Branching(nn.Module):
        def forward(self, x):
            return x * (3 if torch.compiler.is_compiling() else 2)

    model = Branching()
    assert first_divergence(model, torch.compile(model, backend="aot_eager"), X).stage == "dynamo"


def test_aot_autograd_is_blamed_for_dropping_a_write_that_was_not_declared():
    @torch.library.custom_op("casebook_test::bump", mutates_args=())
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    bump.register_fake(lambda x: None)

    class Bumping(nn.Module):
        def forward(self, x):
            h = x * 2
            bump(h)
            return h.sin()

    model = Bumping()
    assert first_divergence(model, torch.compile(model, backend="eager"), X) is None
    found = first_divergence(model, torch.compile(model, backend="aot_eager"), X)
    assert found.stage == "aot_autograd"


def test_a_wrong_decomposition_is_named_with_its_line(monkeypatch):
    from torch._inductor import compile_fx

    def compiled():
        torch.compiler.reset()
        return torch.compile(Wave(), backend="aot_eager_decomp_partition")

    assert first_divergence(Wave(), compiled(), X) is None
    table = compile_fx.select_decomp_table() | {torch.ops.aten.hardswish.default: torch.relu}
    monkeypatch.setattr(compile_fx, "select_decomp_table", lambda: table)
    found = first_divergence(Wave(), compiled(), X)
    assert (found.stage, found.operation) == ("decompositions", "aten.hardswish")
    assert found.line.text.endswith("# bug")


def test_code_that_a_fresh_compilation_does_not_reproduce_gets_no_stage():
    backends = iter([doubling])

    def once(graph, inputs):
        return next(backends, lambda graph, inputs: graph)(graph, inputs)

    found = first_divergence(Wave(), torch.compile(Wave(), backend=once), X)
    assert found.stage == "unknown" and "a fresh compilation agrees" in str(found)


def test_a_wrong_pass_in_the_users_options_is_named_with_the_operation_that_it_replaces():
    class Matmul(nn.Module):
        def forward(self, x):
            return x @ x.T  # bug

    def swap_operands(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
            with graph.inserting_after(node):
                node.replace_all_uses_with(new := graph.call_function(node.target, node.args[::-1]))
            new.meta["val"] = node.meta["val"]
            graph.erase_node(node)

    model, square = Matmul(), X[:, :4].contiguous()
    assert first_divergence(model, torch.compile(model), square) is None
    compiled = torch.compile(model, options={"post_grad_custom_post_pass": swap_operands})
    found = first_divergence(model, compiled, square)
    assert (found.stage, found.subsystem) == ("inductor", "post_grad_passes")
    assert "post_grad_custom_post_pass" in found.explanation
    assert found.operation == "aten.mm" and found.line.text.endswith("# bug")


def test_inductor_is_blamed_for_the_rounding_that_fusion_drops():
    class KeepBest(nn.Module):
        def forward(self, logits):
            scaled = logits / 0.7  # bug
            return scaled.masked_fill(scaled < scaled.amax(-1, keepdim=True), -torch.inf)

    model = KeepBest()
    logits = (4 * torch.randn(32, 64, generator=torch.Generator().manual_seed(0))).bfloat16()
    settings = copy.deepcopy(torch._inductor.config.get_config_copy())
    found = first_divergence(model, torch.compile(model), logits)
    assert (found.stage, found.subsystem) == ("inductor", "emulate_precision_casts")
    assert found.operation == "aten.div" and found.line.text.endswith("# bug")
    assert torch._inductor.config.get_config_copy() == settings
    fixed = torch.compile(model, options={"emulate_precision_casts": True})
    assert first_divergence(model, fixed, logits) is None


def test_other_random_numbers_are_named_as_such():
    model = nn.Dropout()
    found = first_divergence(model, torch.compile(model), X)
    assert found.subsystem == "fallback_random"


def test_a_wrong_lowering_is_named_in_a_compiled_function_that_a_module_calls(monkeypatch):
    from torch._inductor.lowering import lowerings

    def wave(x):
        return x.sin()  # bug

    a, b = nn.Module(), nn.Module()
    a.forward, compiled = wave, torch.compile(wave, options={"fx_graph_cache": False})
    b.forward = lambda x: compiled(x)
    monkeypatch.setitem(lowerings, torch.ops.aten.sin.default, lambda x: x)
    found = first_divergence(a, b, X)
    assert (found.stage, found.subsystem, found.operation) == ("inductor", "lowerings", "aten.sin")
    assert found.line.text.endswith("# bug")


def test_a_bisection_that_crashes_keeps_the_stage_and_leaves_its_reason(monkeypatch):
    from torch._inductor import compile_fx

    def crash(*args):
        raise RuntimeError("no such pass")

    table = compile_fx.select_decomp_table() | {torch.ops.aten.hardswish.default: torch.relu}
    monkeypatch.setattr(compile_fx, "select_decomp_table", lambda: table)
    monkeypatch.setattr(compile_stages, "_bisect", crash)
    found = first_divergence(Wave(), torch.compile(Wave(), backend="aot_eager_decomp_partition"), X)
    assert (found.stage, found.operation) == ("decompositions", None)
    assert "RuntimeError: no such pass" in str(found)
