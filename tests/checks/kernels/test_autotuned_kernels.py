"""The first call of an autotuned kernel is cold, and the caller's caches stay as they were."""

import pytest
import torch
import triton
import triton.language as tl

from helpers import check_kernel

QUICK = {"repeats": 2, "layouts": ()}
CONFIGS = [triton.Config({"BLOCK": size}) for size in (16, 32)]


@triton.jit
def add_square(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    tl.store(out + at, tl.load(out + at, at < n) + value * value, at < n)


def run_once(launch, quantiles):
    launch()
    return [1.0] * len(quantiles)


def launcher(tuned):
    def kernel(x, out):
        tuned[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))

    return kernel


def reference(x, out):
    out += x * x


def case(n=20):
    return torch.randn(n), torch.randn(n)


@pytest.mark.parametrize("wrap", [lambda tuner: tuner, triton.heuristics({})])
@pytest.mark.parametrize(("restored", "found"), [(None, {"first-call"}), (["out"], set())])
def test_a_warm_autotuner_is_tried_cold_and_left_as_it_was(wrap, restored, found):
    tuner = triton.autotune(CONFIGS, ["n"], restore_value=restored, do_bench=run_once)(add_square)
    kernel = launcher(wrap(tuner))
    kernel(*case())
    cache, entries, timings = tuner.cache, dict(tuner.cache), tuner.configs_timings
    report = check_kernel(kernel, reference, [case(), case(7)], **QUICK)
    assert report.findings == found and list(report.tolerances) == ["out after the call"]
    assert "first-call" not in report.skipped
    assert not found or report.evidence["first-call"].cases == (0, 1)
    assert tuner.cache is cache and cache == entries and tuner.configs_timings is timings


def test_a_case_is_cold_though_an_earlier_one_had_the_same_key():
    kernel = launcher(triton.autotune(CONFIGS, [], do_bench=run_once)(add_square))
    harmless = torch.zeros(20), torch.randn(20)
    report = check_kernel(kernel, reference, [harmless, case()], **QUICK)
    assert report.evidence["first-call"].cases == (1,)


def test_the_cache_on_disk_is_not_used_and_the_interpreter_needs_no_timer():
    tuner = triton.autotune(CONFIGS, ["n"])(add_square)
    tuner.cache_results = True  # as on a GPU
    tuner.check_disk_cache = lambda *_: pytest.fail("it looked on disk")
    assert check_kernel(launcher(tuner), reference, [case()], **QUICK).findings == {"first-call"}
    assert tuner.cache_results and not tuner.cache and "do_bench" not in vars(tuner)


def test_later_calls_use_the_config_that_the_caller_has_tuned():
    def kernel(x, out):
        tuner[(1,)](x, out, len(x))  # one program is too few for a block of 16

    tuner = triton.autotune(CONFIGS[::-1], ["n"], restore_value=["out"])(add_square)
    assert check_kernel(kernel, reference, [case()], **QUICK).ok
    tuner.cache[20, "torch.float32", "torch.float32"] = CONFIGS[0]
    assert "inaccurate" in check_kernel(kernel, reference, [case()], **QUICK).findings


def test_an_autotuner_that_is_made_during_the_check_works_after_it():
    tuners = []

    def kernel(x, out):
        if not tuners:
            tuners.append(triton.autotune(CONFIGS, ["n"], do_bench=run_once)(add_square))
        launcher(tuners[0])(x, out)

    assert check_kernel(kernel, reference, [case()], **QUICK).findings == {"first-call"}
    kernel(*case())
    assert len(tuners[0].cache) == 1
