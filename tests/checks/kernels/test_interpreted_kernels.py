"""What Triton's interpreter would hide, or get wrong."""

import pytest
import torch
import triton
import triton.language as tl

from helpers import check_kernel
from helpers.runtime import interpreter

QUICK = {"repeats": 2, "layouts": ()}


@triton.jit
def double(x, out, rows, width, floor, THROUGH: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, 8)
    inside = (row < rows) & (column < width) & (tl.load(floor) < 1.0)
    values = tl.load(x + row * width + column, inside, 0.0).to(THROUGH)
    tl.store(out + row * width + column, values + values, inside)


def doubled(x, through=tl.float32):
    out = torch.empty_like(x)
    double[(len(x) + 1,)](x, out, *x.shape, torch.zeros(1), through)
    return out


def test_a_mask_may_combine_scalars_and_vectors():
    check_kernel(doubled, lambda x: 2 * x, [(torch.randn(3, 5),)], **QUICK).assert_ok()


@pytest.mark.parametrize(
    ("dtype", "through"), [(torch.bfloat16, tl.float32), (torch.float32, tl.bfloat16)]
)
def test_bfloat16_is_refused_in_an_argument_or_a_cast(dtype, through):
    cases = [(torch.randn(2, 5),), (torch.randn(2, 5, dtype=dtype),)]
    with pytest.raises(ValueError, match="interpreter computes wrongly in bfloat16"):
        check_kernel(lambda x: doubled(x, through), lambda x: 2 * x, cases, **QUICK)


def test_bfloat16_tensors_may_be_upcast_before_the_launch():
    cases = [(torch.randn(2, 5).bfloat16(),)]
    assert check_kernel(
        lambda x: doubled(x.float()).to(x.dtype), lambda x: 2 * x, cases, **QUICK
    ).ok


def test_turning_the_interpreter_on_refuses_bfloat16_outside_a_check(monkeypatch):
    monkeypatch.setattr(interpreter, "_refusing_always", False)
    interpreter.interpret_triton()
    with pytest.raises(ValueError, match="bfloat16"):
        doubled(torch.ones(2, 5).bfloat16())
    assert doubled(torch.ones(2, 5).half()).eq(2).all()


@triton.jit
def reduce_row(x, out, n, HOW: tl.constexpr):
    at = tl.arange(0, 8)
    if HOW == "sum with other":
        result = tl.sum(tl.load(x + at, at < n, 0))
    elif HOW == "sum of selected":
        result = tl.sum(tl.where(at < n, tl.load(x + at, at < n), 0))
    elif HOW == "sum":
        result = tl.sum(tl.load(x + at, at < n))
    else:
        result = tl.max(tl.load(x + at, at < n))
    tl.store(out, result)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32])
@pytest.mark.parametrize(
    ("how", "found"), [("sum with other", 0), ("sum of selected", 0), ("sum", 1), ("max", 1)]
)
def test_a_masked_load_with_no_other_is_undefined(how, found, dtype):
    def kernel(x):
        out = x.new_zeros(())
        reduce_row[(1,)](x, out, len(x), how)
        return out

    reference = torch.max if how == "max" else lambda x: x.sum(dtype=x.dtype)
    report = check_kernel(kernel, reference, [(torch.tensor([1, 0, 1]).to(dtype),)], **QUICK)
    assert report.findings == ({"uninitialised"} if found else set())
    assert not found or "no `other`" in report.evidence["uninitialised"].experiment


@triton.jit
def running_total(x, out, done, HOW: tl.constexpr):
    row = tl.program_id(0)
    if HOW == "each waits for its turn":
        while tl.atomic_add(done, 0) < row:
            pass
    tl.store(out + row, tl.load(x + row) + tl.load(out + row - 1, row > 0, 0.0))
    tl.atomic_add(done, 1)


@pytest.mark.parametrize("how", ["each reads the one before", "each waits for its turn"])
def test_a_load_of_what_another_program_stores_is_a_race_unless_it_waits(how):
    def kernel(x):
        out = torch.zeros_like(x)
        running_total[(len(x),)](x, out, torch.zeros(1, dtype=torch.int32), how)
        return out

    report = check_kernel(kernel, lambda x: x.cumsum(0), [(torch.randn(4),)], **QUICK)
    assert report.findings == (set() if "waits" in how else {"race"})
    assert ("race" in report.skipped) == ("waits" in how)


@triton.jit
def split_sum(x, partials, total, done):
    row = tl.program_id(0)
    tl.store(partials + row, tl.load(x + row))
    if tl.atomic_add(done, 1) == 3:
        tl.store(total, tl.sum(tl.load(partials + tl.arange(0, 4))))


def test_the_last_program_to_finish_may_read_what_the_others_stored():
    def kernel(x):
        total = x.new_empty(())
        split_sum[(4,)](x, torch.empty_like(x), total, torch.zeros(1, dtype=torch.int32))
        return total

    check_kernel(kernel, torch.sum, [(torch.randn(4),)], **QUICK).assert_ok(require="race")


@triton.jit
def copy_and_report(x, out, progress, ATOMIC: tl.constexpr):
    row = tl.program_id(0)
    tl.store(out + row, tl.load(x + row))
    if ATOMIC:
        tl.atomic_store(progress, row + 1)
    else:
        tl.store(progress, row + 1)


@pytest.mark.skipif(not hasattr(tl, "atomic_store"), reason="it is new in Triton 3.9")
@pytest.mark.parametrize("atomic", [True, False])
def test_an_atomic_store_is_no_race(atomic):
    def kernel(x):
        out = torch.empty_like(x)
        copy_and_report[(len(x),)](x, out, torch.zeros(1, dtype=torch.int32), atomic)
        return out

    report = check_kernel(kernel, torch.clone, [(torch.randn(4),)], **QUICK)
    assert report.findings == (set() if atomic else {"race"}) and "race" not in report.skipped


@triton.jit
def copy_without_a_mask(x, out, n):
    at = tl.arange(0, 8)
    tl.store(out + at, tl.load(x + at, at < n, 1.0))


def test_a_buffer_that_arithmetic_made_has_guard_bands():
    def kernel(x):
        out = x * 0
        copy_without_a_mask[(1,)](x, out, len(x))
        return out

    report = check_kernel(kernel, torch.clone, [(torch.randn(5),)], **QUICK)
    assert report.findings == {"writes-out-of-bounds"}
