import json
import math

import pytest
import torch

from helpers import benchmark
from helpers.performance import memory, timing
from helpers.performance.benchmarking import Skip


@pytest.fixture
def costing(monkeypatch):
    """Contenders that advance a false clock: by `cost` x size, and by 100 more on a first call."""
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def contender(cost, value=1.0, full_from=math.inf, full_on_call=math.inf):
        def set_up(size):
            clock[0] += 1000
            calls = []

            def call():
                calls.append(1)
                if size >= full_from or len(calls) >= full_on_call:
                    raise torch.OutOfMemoryError
                clock[0] += cost * size + 100 * (len(calls) == 1)
                return {"y": [torch.full((size,), value)]}

            return call

        return set_up

    return contender


def test_set_up_compilation_and_warm_time_are_kept_apart(costing):
    result = benchmark({"slow": costing(6), "fast": costing(2)}, [1, 5])
    point = result["fast", 5]
    assert (point.time.median, point.compilation, point.error, point.peak) == (10, 100, 0, None)
    assert result.speedup("fast", 1) == 3 and "3.00" in str(result)


@pytest.mark.parametrize("value", [1.01, math.nan])
def test_a_wrong_result_is_not_timed_unless_it_is_meant_to_differ(costing, value):
    contenders = {"wrong": costing(1, value), "floor": costing(1, 0.0), "right": costing(6)}
    result = benchmark(contenders, [2], reference="right", unchecked=["floor"])
    assert (result["wrong", 2].status, result["wrong", 2].time) == ("wrong", None)
    assert "result['y'][0]" in result["wrong", 2].note and result.speedup("wrong", 2) is None
    assert result.speedup("floor", 2) == 6


def test_missing_points_are_never_given_a_value(costing):
    def shy(size):
        raise Skip("not today")

    contenders = {
        "reference": costing(1, full_from=9),
        "hungry": costing(1, full_from=3),
        "later": costing(1, full_on_call=4),
        "shy": shy,
        "frugal": costing(1),
    }
    result = benchmark(contenders, [1, 3, 9])
    assert [result["hungry", n].status for n in (1, 3, 9)] == ["ok", *["out of memory"] * 2]
    assert (result["later", 1].status, result["later", 1].time) == ("out of memory", None)
    assert (result["shy", 1].status, result["shy", 1].note) == ("skipped", "not today")
    assert "nothing to check against" in result["frugal", 9].note
    line = next(line for line in result.plot().axes[0].lines if line.get_label() == "hungry")
    assert [math.isnan(y) for y in line.get_ydata()] == [False, True, True]


@pytest.mark.parametrize("reason", [Skip("not today"), torch.OutOfMemoryError()])
def test_no_timed_call_pays_for_the_memory_that_another_gave_back(monkeypatch, reason):
    clock, pool = [0.0], set()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(memory, "release", pool.clear)

    def call():
        clock[0] += 2 if pool else 50  # the driver is slower than the allocator's cache
        pool.add("block")
        return torch.ones(1)

    def drops_out(size):
        raise reason

    result = benchmark({"stays": lambda size: call, "drops out": drops_out}, [1], repeats=1)
    assert result["stays", 1].time.median == 2


def test_a_real_failed_allocation_is_out_of_memory_and_other_errors_are_raised():
    huge = {"a": lambda size: lambda: torch.empty(size)}
    assert benchmark(huge, [2**58])["a", 2**58].status == "out of memory"
    with pytest.raises(RuntimeError, match="negative"):
        benchmark(huge, [-1])


def test_peak_and_retained_memory(monkeypatch):
    gpu = {"live": 1000, "peak": 9999}
    monkeypatch.setattr(memory, "allocated", lambda: gpu["live"])
    monkeypatch.setattr(memory.machine, "peaks", {"gpu": 0})
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: gpu["peak"])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: gpu.update(peak=0))

    def call():
        gpu.update(live=1030, peak=max(gpu["peak"], 1530))  # it keeps 30 and borrows 500
        return torch.ones(1)

    point = benchmark({"a": lambda size: call}, [1])["a", 1]
    assert (point.peak, point.retained, memory.machine.peaks["gpu"]) == (500, 30, 9999)


def test_a_trace_for_each_point(tmp_path):
    benchmark({"a/b": lambda n: lambda: torch.ones(n).cumsum(0)}, [3], trace=tmp_path)
    events = json.loads((tmp_path / "a_b-3.json").read_text())["traceEvents"]
    assert any(event.get("name") == "aten::cumsum" for event in events)


def test_a_reference_must_return_something_to_compare():
    with pytest.raises(ValueError, match="returns no tensor"):
        benchmark({"a": lambda size: lambda: None}, [1])


def test_the_fullest_moment_is_not_the_last():
    steps = [("alloc", 1, 5), ("alloc", 2, 7), ("free_requested", 1, 5), ("alloc", 3, 1)]
    steps += [("free_completed", 1, 5), ("free_completed", 9, 99), ("alloc", 1, 4)]
    events = [dict(action=action, addr=address, size=size) for action, address, size in steps]
    assert memory.fullest_moment(events) == [5, 7, 1]


def against(right, other, **options):
    contenders = {"right": lambda n: lambda: right, "other": lambda n: lambda: other}
    return benchmark(contenders, [1], repeats=1, **options)


def test_ok_needs_a_check_and_no_wrong_point(costing):
    def shy(size):
        raise Skip("not today")

    right = {"right": costing(1)}
    assert benchmark(right | {"same": costing(2), "shy": shy}, [1]).skipped == {("shy", 1)}
    benchmark(right | {"same": costing(2), "shy": shy}, [1]).assert_ok()
    assert not benchmark(right | {"shy": shy}, [1]).ok
    assert not benchmark(right | {"floor": costing(1, 0.0)}, [1], unchecked=["floor"]).ok
    with pytest.raises(AssertionError, match="NOT OK: 1 right, 1 wrong"):
        benchmark(right | {"same": costing(2), "other": costing(1, 2.0)}, [1]).assert_ok()


def test_one_value_cannot_hide_in_a_large_result():
    right = torch.randn(4, 50_257).bfloat16()
    wrong = right.clone()
    wrong[2, 77] += 7.75
    assert "a value in row 2" in against(right, wrong)["other", 1].note
    assert against(right, right * 3 / 3).ok


def test_nan_on_both_sides_is_no_agreement():
    nan = torch.full((4,), math.nan)
    assert not against(nan, nan).ok and "all NaN" in against(nan, nan)["right", 1].note


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_reference_that_is_mostly_not_finite_checks_nothing(value):
    broken, masked = torch.tensor([1, value, value]), torch.tensor([1, -math.inf, -math.inf])
    assert not against(broken, broken) and against(masked, masked)


def test_a_failed_benchmark_is_false_and_a_nan_tolerance_is_refused():
    assert not against(torch.ones(2), torch.zeros(2))
    with pytest.raises(ValueError, match="tolerance"):
        against(torch.ones(2), torch.zeros(2), tolerance=math.nan)


def test_arrays_numbers_complex_and_fp8_results_are_checked():
    x = torch.rand(64) + 1
    assert against(x, x.numpy()).ok and not against((x, 1.0), (x, 2.0)).ok
    assert against(torch.fft.fft(x), torch.fft.fft(x.double()).cfloat()).ok
    assert not against(torch.fft.fft(x), torch.fft.fft(x).conj()).ok
    fp8 = torch.float8_e4m3fn
    assert against(x, x.to(fp8)).ok and not against(x, (1.3 * x).to(fp8)).ok


def test_the_warm_call_is_checked_too():
    def adding_up(size):
        total = torch.zeros(3)
        return lambda: total.add_(1)

    result = benchmark({"right": lambda n: lambda: torch.ones(3), "adds": adding_up}, [1])
    assert "on its second call" in result["adds", 1].note
    assert benchmark({"one": adding_up, "same": adding_up}, [1]).ok
