import dataclasses
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from helpers import compare
from helpers.numerics import tensors

NAN, INF = math.nan, math.inf
NARROW = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
NARROW += [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
INTEGERS = [
    np.bool_,
    np.uint8,
    np.int8,
    np.int16,
    np.uint16,
    np.int32,
    np.uint32,
    np.int64,
    np.uint64,
]


def test_distances_worked_by_hand():
    result = compare(torch.tensor([[3.0, 0.0], [1.0, 4.0]]), torch.tensor([[3.0, 0.0], [0.0, 4.0]]))
    assert (result.max_abs, result.rel_l2, result.first_mismatch) == (1.0, 0.2, (1, 0))
    assert (result.mismatches, result.total, result.equal) == (1, 4, False)
    assert "1 of 4 values differ" in repr(result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.equal = True


@pytest.mark.parametrize("dtype", NARROW)
@given(data=st.data())
def test_steps_match_a_sorted_list_of_every_value(dtype, data):
    patterns = torch.arange(256**dtype.itemsize).to(tensors.SIGNED[dtype.itemsize])
    values = patterns.view(dtype).double()
    ladder = values[values.isfinite()].unique()
    i, j = (data.draw(st.integers(0, len(ladder) - 1)) for _ in range(2))
    result = compare(ladder[i].to(dtype), ladder[j].to(dtype))
    assert (result.max_ulp, result.max_abs) == (abs(i - j), abs(ladder[i] - ladder[j]))


@given(st.floats(allow_nan=False, min_value=-1e308, max_value=1e308))
def test_neighbouring_doubles_are_one_step_apart(value):
    result = compare(np.nextafter(value, INF), np.float64(value))
    assert result.max_ulp == 1 and result.max_abs > 0 and result.rel_l2 > 0


@given(st.integers(-(2**63), 2**63 - 1), st.integers(-(2**63), 2**63 - 1))
def test_integers_neither_overflow_nor_lose_low_bits(a, b):
    assert compare(torch.tensor(a), torch.tensor(b)).max_abs == pytest.approx(abs(a - b), rel=1e-15)
    assert compare(torch.tensor(a), torch.tensor(a ^ 1)).max_abs == 1


@given(st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), max_size=8))
def test_equality_agrees_with_numpy(pairs):
    a, b = np.array(pairs, dtype=np.float32).reshape(-1, 2).T
    result = compare(a, b)
    assert result.equal == np.array_equal(a, b, equal_nan=True)
    assert not any(map(math.isnan, (result.max_abs, result.rel_l2, result.max_ulp)))
    assert compare(a, a).same_bits


@pytest.mark.parametrize(("a", "b"), [(NAN, 1.0), (1.0, NAN), (INF, -INF), (INF, 1.0), (NAN, INF)])
def test_unmatched_special_values_are_infinitely_far(a, b):
    result = compare(torch.tensor([1.0, a]), torch.tensor([1.0, b]))
    assert (result.max_abs, result.rel_l2, result.max_ulp) == (INF, INF, INF)


def test_signed_zeros_are_equal_with_other_bits():
    result = compare(torch.tensor(0.0), torch.tensor(-0.0))
    assert result.equal and not result.same_bits and result.max_ulp == 0


def test_steps_are_those_of_the_actual_dtype():
    assert compare(torch.tensor(1.0).bfloat16(), torch.tensor(1 + 2**-6)).max_ulp == 2
    assert compare(torch.tensor(1.0), torch.tensor(1 + 2**-6).bfloat16()).max_ulp == 2**17


def test_pieces_and_strides_do_not_change_the_result(monkeypatch):
    a = torch.randn(7, 9, 5).permute(2, 0, 1)
    b = a.contiguous()
    b[3, 2, 8] += 1
    b[4, 0, 0] -= 2
    monkeypatch.setattr(tensors, "PIECE", 4)
    result = compare(a, b)
    assert (result.first_mismatch, result.mismatches) == ((3, 2, 8), 2)
    assert result.rel_l2 == pytest.approx(float((a - b).norm() / b.norm()))


def test_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        compare(torch.ones(3, 1), torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@given(i=st.integers(-100, 100), j=st.integers(-100, 100))
def test_subnormals_are_counted_through_zero(dtype, i, j):
    step = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    result = compare(torch.tensor(i * step, dtype=dtype), torch.tensor(j * step, dtype=dtype))
    assert (result.equal, result.max_ulp, result.max_abs) == (i == j, abs(i - j), abs(i - j) * step)
    assert j == 0 or result.rel_l2 == pytest.approx(abs(i - j) / abs(j))


@given(data=st.data(), kinds=st.tuples(*[st.sampled_from(INTEGERS)] * 2))
def test_any_two_integer_types_agree_with_pythons_integers(data, kinds):
    a, b = (data.draw(arrays.arrays(kind, 3)) for kind in kinds)
    gap = max(abs(int(x) - int(y)) for x, y in zip(a, b, strict=True))
    result = compare(a, b)
    assert result.equal == (gap == 0) and result.max_abs == pytest.approx(gap, rel=1e-15)


@given(data=st.data(), shape=arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
def test_any_shape_and_layout_agrees_with_numpy(data, shape):
    values = st.sampled_from([0.0, -0.0, 1.0, -2.5, 2.0**-149, NAN, INF, -INF])
    a, b = (data.draw(arrays.arrays(np.float32, shape, elements=values)) for _ in range(2))
    order = data.draw(st.permutations(range(len(shape))))
    strided = torch.from_numpy(np.stack([a, a], -1))[..., 0].permute(order)
    a, b = a.transpose(order), b.transpose(order)
    wrong = np.argwhere((a != b) & ~(np.isnan(a) & np.isnan(b)))
    result = compare(strided, b)
    assert (result.mismatches, result.total) == (len(wrong), a.size)
    assert result.first_mismatch == (tuple(wrong[0]) if len(wrong) else None)
    assert result.same_bits == (a.tobytes() == b.tobytes()) and str(result)


def test_a_nested_result_is_as_far_off_as_its_worst_part():
    right = {"logits": torch.full((99,), 1e6), "aux": (torch.ones(2), None, 0.5), "mode": "eval"}
    wrong = right | {"aux": [np.array([1.0, 3.0]), None, 0.5]}
    assert compare(right, right).same_bits and compare(right, right).total == 102
    result = compare(wrong, right)
    assert (result.max_abs, result.mismatches, result.first_mismatch) == (2, 1, ("aux", 0, 1))
    assert result.rel_l2 == pytest.approx(math.sqrt(2)) and "['aux'][0]" in str(result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": None}, r"only expected has \['y'\]"),
        ({"z": 1}, r"only actual has \['z'\]"),
        ({"y": torch.ones(3)}, r"at \['y'\]: shapes differ"),
        ({"mode": "train"}, "the text differs"),
    ],
)
def test_nests_of_other_parts_are_refused(change, message):
    right = {"x": torch.ones(1), "y": torch.ones(2), "mode": "eval"}
    with pytest.raises(ValueError, match=message):
        compare(right | change, right)


def test_a_cache_is_compared_and_an_object_without_numbers_is_listed():
    def result(key):
        cache = transformers.DynamicCache()
        cache.update(torch.full((1, 1, 2, 2), key), torch.ones(1, 1, 2, 2), 0)
        return {"cache": cache, "handle": object()}

    assert compare(result(1.0), result(3.0)).max_abs == 2
    assert "not compared: ['handle']" in str(compare(result(1.0), result(1.0)))
    for nothing in ({}, {"a": None}, "text", None):
        with pytest.raises(TypeError, match="array of numbers"):
            compare(nothing, nothing)


def test_lists_of_like_tensors_are_one_array():
    rows = [torch.tensor([3.0]), torch.tensor([4.0])]
    result = compare([rows[0], rows[1] + 1], rows)
    assert (result.rel_l2, result.first_mismatch) == (0.2, (1, 0))
    assert compare([[1, 2], [3, 4]], torch.tensor([[1, 2], [3, 4]])).equal


def test_sparse_and_lazily_negated_tensors_are_read():
    x = torch.rand(8)
    assert compare(x.to_sparse(), x).equal and compare(torch.complex(x, x).conj().imag, -x).equal
    with pytest.raises(ValueError, match="meta tensor"):
        compare(x.to("meta"), x)
