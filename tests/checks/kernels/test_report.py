"""The report leads with the cause, pickles whatever the case holds, and hides no reason."""

import json
import pickle
import threading

import pytest
import torch

from helpers import check_kernel, compare

QUICK = {"repeats": 2, "layouts": ()}


def test_a_gradient_is_folded_under_the_wrong_output_that_can_cause_it():
    cases = [(torch.randn(n, requires_grad=True),) for n in (5, 3)]
    report = check_kernel(lambda x: 1.001 * x.sin(), torch.sin, cases, **QUICK)
    assert list(report.evidence) == ["inaccurate", "gradient"]
    assert [finding.follows for finding in report.evidence.values()] == [None, "inaccurate"]
    assert str(report).count("try next") == 1
    assert "may follow from it: gradient (the gradient of x has relative error" in str(report)


def test_a_gradient_that_is_wrong_in_another_case_is_not_folded():
    def kernel(x):
        return x.sin() + 1 if len(x) == 5 else x.sin() + x - x.detach()

    cases = [(torch.randn(n, requires_grad=True),) for n in (5, 3)]
    report = check_kernel(kernel, torch.sin, cases, **QUICK)
    assert report.findings == {"inaccurate", "gradient"} and str(report).count("try next") == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("extra", [lambda x: x, threading.Lock(), [torch.ones(2), lambda: 0]])
def test_a_report_pickles_whatever_the_case_holds(extra, dtype):
    x = torch.randn(4, 3).to(dtype).T
    report = check_kernel(
        lambda x, extra, n: x.float() + n, lambda x, extra, n: x.float(), [(x, extra, 1)], **QUICK
    )
    again = pickle.loads(pickle.dumps(report))
    assert again.to_json() == report.to_json() == pickle.loads(pickle.dumps(again)).to_json()
    assert json.loads(again.to_json())["findings"] == ["inaccurate"]
    tensor, stand_in, number = again.evidence["inaccurate"].arguments
    assert compare(tensor, x).same_bits and number == 1 and "pickle" in stand_in.reason.lower()


def test_the_reason_why_a_run_of_the_reference_failed_is_kept():
    def only_in(dtype):
        def reference(x):
            assert x.dtype == dtype, f"it needs {dtype}"
            return x.sin()

        return check_kernel(torch.sin, reference, [(torch.randn(4),)], **QUICK)

    (note,) = only_in(torch.float32).notes
    assert "it needs torch.float32" in note
    assert "it needs torch.float64" in only_in(torch.float64).reasons["dtype"]


def test_an_experiment_that_ran_on_one_case_is_not_skipped():
    cases = [(torch.randn(3, 4, requires_grad=True),), (torch.randn(()),)]
    report = check_kernel(torch.sin, torch.sin, cases, repeats=2, layouts="transposed")
    report.assert_ok(require=["gradient", "layout", "inaccurate", "crash"])


def test_an_error_in_a_repeat_is_a_finding_and_what_it_hides_is_skipped():
    calls = iter([1])
    report = check_kernel(lambda x: x * next(calls), torch.clone, [(torch.randn(4),)], **QUICK)
    assert report.findings == {"error"} and {"inaccurate", "first-call"} <= report.skipped


@pytest.mark.parametrize(("error", "ok"), [(0.0, True), (0.02, True), (0.05, False)])
def test_one_bfloat16_row_is_judged_near_its_limit(error, ok):
    def kernel(x):
        y = x.float().tanh()
        y[7] *= 1 + error
        return y.bfloat16()

    assert check_kernel(kernel, torch.tanh, [(torch.randn(64, 32).bfloat16(),)], **QUICK).ok == ok


def test_a_reference_may_resize_its_destination():
    def sin(x, out):
        torch.sin(x, out=out)

    cases = [(torch.randn(4), torch.empty(0))]
    assert check_kernel(sin, sin, cases, **QUICK).ok
    assert not check_kernel(lambda x, out: sin(2 * x, out), sin, cases, **QUICK).ok
