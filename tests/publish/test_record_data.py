import json
from collections import Counter, namedtuple
from dataclasses import dataclass, field, make_dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import compare
from helpers.publish.records.record_data import RENAMED, NotData, decode, encode, prune

ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
KEYS = st.recursive(ATOMS, lambda inner: st.tuples(inner, inner), max_leaves=3)
VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner)
)


def round_trip(value, classes=()):
    text = json.dumps(encode(value, 10**6), allow_nan=False, sort_keys=True)
    return decode(json.loads(text), lambda _, name: [c for c in classes if c.__name__ == name])


@given(VALUES)
def test_plain_values_come_back_in_their_own_types_and_order(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        *({1, 2}, frozenset("a"), range(1, 9, 2), slice(None, 3), 1j, Counter("aab")),
        *({"tuple": 1}, torch.bfloat16, torch.device("cuda:0"), np.float32(1.5)),
        *(np.arange(6).reshape(2, 3).T, np.array(["ab"]), np.zeros((0, 2)), np.ones(2, ">f4")),
    ],
    ids=repr,
)
def test_other_kinds_of_data(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.cfloat])
def test_tensors_keep_their_bits_whatever_their_layout(dtype):
    whole = torch.tensor([[0.1, -0.0, 3], [float("nan"), 5, 6]], requires_grad=True).to(dtype)
    for tensor in (whole, whole.T, whole[0, 0], whole[:0], whole[0].expand(2, 3)):
        again = round_trip(tensor)
        assert (again.dtype, repr(again.tolist())) == (dtype, repr(tensor.tolist()))


def test_a_result_keeps_its_class_if_that_is_known_and_its_fields_in_any_case():
    result = compare(torch.ones(2), torch.zeros(2))
    assert str(round_trip(result, [type(result)])) == str(result)

    @dataclass
    class Mine:
        point: tuple

    again = round_trip(Mine(namedtuple("Point", "x y")(1, 2)))
    assert (again.point.y, again.point) == (2, (1, 2))


def result_class(module, fields, name="Layer"):
    kind = make_dataclass(name, fields)
    kind.__module__ = f"helpers.{module}"
    return kind


def test_a_result_that_has_moved_never_comes_back_as_another_class_of_its_name():
    stored = result_class("old", ["module", "error"])("mlp", 0.5)
    moved = result_class("new", ["module", "error", ("role", str, field(default=""))])
    usurper, unrelated = result_class("old", ["module", "weight"]), type("Layer", (), {})
    as_tuple = namedtuple("Layer", "module error")
    others = [usurper, unrelated, as_tuple]
    assert round_trip(stored, [*others, moved]) == moved("mlp", 0.5)
    assert vars(gone := round_trip(stored, others)) == vars(stored) and type(gone) not in others


def test_of_two_classes_that_fit_only_the_one_in_the_stored_module_is_taken():
    own, one, other = (result_class(module, ["error"]) for module in ("old", "one", "other"))
    assert type(round_trip(own(1), [one, own, other])) is own
    with pytest.raises(NotData, match=r"helpers\.old\.Layer .* helpers\.one or helpers\.other"):
        round_trip(own(1), [one, other])


def test_a_class_and_its_fields_can_be_renamed(monkeypatch):
    old = result_class("old", ["number", "incoming"], "Case")
    new = result_class("new", ["number", "grad_outputs"], "Trial")
    monkeypatch.setitem(RENAMED, ("helpers.old", "Case.incoming"), "grad_outputs")
    assert round_trip(old(1, [2]), [old]) == old(1, [2])
    monkeypatch.setitem(RENAMED, ("helpers.old", "Case"), "Trial")
    assert vars(round_trip(old(1, [2]), [new])) == {"number": 1, "grad_outputs": [2]}


def test_a_named_tuple_may_gain_a_field_with_a_default():
    old, new = namedtuple("Phase", "batch"), namedtuple("Phase", "batch total", defaults=[9])
    again = round_trip(old(1), [new])
    assert type(again) is new and again == (1, 9)
    with pytest.raises(NotData, match=r"Phase\.total is not stored"):
        round_trip(old(1), [namedtuple("Phase", "batch total")])


def test_what_is_not_data_is_refused_quickly_and_left_as_it_was():
    loop, numbers = [], iter(range(3))
    loop.append(loop)
    vast = torch.zeros(1).expand(10**6, 10**6)
    for value in (loop, numbers, print, vast, torch.empty(2, device="meta"), np.array([print])):
        with pytest.raises(NotData):
            encode([value], 10**6)
    assert list(numbers) == [0, 1, 2]


Point = namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("value", "accesses", "kept"),
    [
        ({"a": 1, "b": 2}, [("['a']",)], {"a": 1}),
        ({"a": 1}, [("['absent']",)], {}),
        ({(1, "a"): 1, (2, "a"): 2}, [("[(1, 'a')]",)], {(1, "a"): 1}),
        ({1.0: "x", 2: "y"}, [("[1]",)], {1.0: "x"}),
        ({np.int64(1): "x", 2: "y"}, [("[1]",)], {np.int64(1): "x", 2: "y"}),
        ({"a": 1, "b": 2}, [("['a']",), (".items",)], {"a": 1, "b": 2}),
        ([1, (2, 3), 4], [("[-1]",), ("[1]", "[0]")], [None, (2, None), 4]),
        ([{"a": 1, "b": 2, "c": 3}], [("[0]", "['a']"), ("[-1]", "['b']")], [{"a": 1, "b": 2}]),
        (Point({"a": 1, "b": 2}, 3), [(".x", "['a']")], Point({"a": 1}, None)),
        (Point(1, 2), [(".x",), ("._asdict",)], Point(1, 2)),
    ],
)
def test_pruning_keeps_what_is_read_and_nothing_else(value, accesses, kept):
    stored, parts = prune(json.loads(json.dumps(encode(value, 10**6))), accesses)
    assert decode(stored, lambda *_: []) == kept
    assert all(any(access[: len(part)] == part for part in parts) for access in accesses)


def test_a_tuple_that_answers_to_any_attribute_is_not_followed_for_ever():
    with pytest.raises(NotData):
        encode(mock.call(object()), 10**6)
