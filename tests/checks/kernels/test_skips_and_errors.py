"""A refusal is a skip, which `require=` does not pass. Any other error is a finding."""

import pickle

import pytest
import torch

from helpers import check_kernel

QUICK = {"repeats": 2, "layouts": ()}


def on_other_layouts(action):
    return lambda x: 2 * x if x.is_contiguous() else action(x)


def raising(error):
    def action(x):
        raise error

    return action


def asserting(x):
    assert x.stride(-1) == 1


def unpacking(x):
    (only,) = x.stride()
    return only


def assert_cannot_require(report, name):
    report.assert_ok()
    with pytest.raises(AssertionError, match=f"could not look for {name}"):
        report.assert_ok(require=[name])


@pytest.mark.parametrize(
    "action",
    [
        asserting,
        raising(ValueError("no")),
        raising(RuntimeError("no")),
        raising(NotImplementedError()),
        raising(RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")),
        lambda x: x.view(-1),
    ],
)
def test_one_refused_layout_among_others_is_a_skip_that_require_notices(action):
    options = {"repeats": 2, "layouts": ["transposed", "misaligned"]}
    report = check_kernel(
        on_other_layouts(action), lambda x: x + x, [(torch.randn(3, 4),)], **options
    )
    assert "1 other layout" in report.covered
    assert_cannot_require(pickle.loads(pickle.dumps(report)), "layout")
    report.assert_ok(require=["first-call"])


@pytest.mark.parametrize("tensor", [torch.ones(3, 4), torch.ones(4, 3).T])
@pytest.mark.parametrize(
    "action",
    [
        lambda x: torch.zeros(2)[5],
        lambda x: x + torch.zeros(99),
        lambda x: x.as_strided((9, 9), (9, 1)),
        lambda x: len(None),
        unpacking,
        raising(KeyError("stride")),
        raising(RuntimeError("CUDA error: misaligned address")),
    ],
)
def test_a_crash_on_a_layout_is_a_finding(action, tensor):
    kernel = on_other_layouts(action)
    report = check_kernel(kernel, lambda x: x + x, [(tensor,)], repeats=2, layouts="transposed")
    assert report.findings == {"error"} and "first-call" not in report.skipped
    assert not report.evidence["error"].arguments[0].is_contiguous()


@pytest.mark.parametrize(("error", "found"), [(ValueError, set()), (KeyError, {"error"})])
def test_an_error_in_a_second_backward_pass(error, found):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

        @staticmethod
        def backward(ctx, grad_output):
            if hasattr(ctx, "used"):
                raise error("only once")
            ctx.used = True
            return 2 * grad_output

    report = check_kernel(
        Double.apply, lambda x: x + x, [(torch.randn(3).requires_grad_(),)], **QUICK
    )
    assert report.findings == found
    if not found:
        assert_cannot_require(report, "overwrites-saved")


def test_a_crash_on_other_values_is_a_finding():
    x = torch.randn(4)
    table = {tuple(x.tolist()): x.sin()}
    report = check_kernel(lambda x: table[tuple(x.tolist())].clone(), torch.sin, [(x,)], **QUICK)
    assert report.findings == {"error"}


def test_require_notices_one_case_that_could_not_be_judged():
    cases = [(torch.rand(3).requires_grad_(),), ((-torch.rand(3)).requires_grad_(),)]
    report = check_kernel(torch.sqrt, torch.sqrt, cases, **QUICK)
    assert_cannot_require(report, "inaccurate")
    assert_cannot_require(report, "gradient")


def test_require_notices_integers_that_were_never_changed():
    report = check_kernel(torch.neg, torch.neg, [(torch.arange(4),)], **QUICK)
    assert_cannot_require(report, "stale-state")


def test_require_notices_tensors_inside_an_object():
    class Cache:
        def __init__(self):
            self.keys = torch.randn(3)

    def add(x, cache):
        return x + cache.keys

    report = check_kernel(add, add, [(torch.randn(3), Cache())], **QUICK)
    assert "the tensors inside cache" in report.skipped
    assert_cannot_require(report, "overwrites-input")


@pytest.mark.parametrize(
    ("kernel", "reference", "dtype"),
    [
        (lambda x: x.double().sin(), torch.sin, torch.float32),
        (lambda x: x.float().sin(), torch.sin, torch.float16),
        (lambda x: x.argmax(1).int(), lambda x: x.argmax(1), torch.float32),
        (lambda x: (x, (x > 0).float()), lambda x: (x, x > 0), torch.float32),
        (lambda x: x.clone() if x.is_contiguous() else x.double(), torch.clone, torch.float32),
    ],
)
def test_an_output_in_another_dtype_is_a_finding(kernel, reference, dtype):
    cases = [(torch.randn(3, 4, dtype=dtype),)]
    report = check_kernel(kernel, reference, cases, repeats=2, layouts="transposed")
    assert report.findings == {"dtype"} and not report.ok


def test_a_python_number_has_no_dtype_to_differ():
    assert check_kernel(torch.sum, lambda x: x.sum().item(), [(torch.rand(4),)], **QUICK).ok
