import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import shrink


def one_before_two(batch):
    """A request that holds 1 comes before another that holds 2."""
    return any(1 in a and 2 in b for i, a in enumerate(batch) for b in batch[i + 1 :])


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list, tuple])
def test_it_finds_the_two_tokens_that_matter(kind):
    batch = [[7, 7], [5, 6, 1, 8, 9], [3], [4, 4, 2, 4], [9]]
    small = shrink(one_before_two, [kind(r) for r in batch])
    assert [list(r) for r in small] == [[1], [2]] and type(small[0]) is type(kind([1]))


def test_text_and_features_keep_their_form():
    assert shrink(lambda batch: any("b" in r and "y" in r for r in batch), ["x", "abcxyz"]) == [
        "by"
    ]
    features = torch.arange(24.0).reshape(6, 4)
    assert shrink(lambda batch: 13 in batch[0], [features])[0].tolist() == [[12, 13, 14, 15]]


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=6), min_size=1, max_size=4))
def test_no_one_request_or_token_can_be_dropped(batch):
    def fails(some):  # an erratic bug, which shrinking cannot assume anything about
        assert some and all(some)
        return some == batch or hash(tuple(map(tuple, some))) % 3 == 0

    small = shrink(fails, batch)
    assert fails(small)
    for i, request in enumerate(small):
        assert len(small) == 1 or not fails(small[:i] + small[i + 1 :])
        for t in range(len(request)) if len(request) > 1 else ():
            assert not fails([*small[:i], request[:t] + request[t + 1 :], *small[i + 1 :]])


def test_a_large_batch_takes_few_calls():
    batch, calls = [torch.zeros(4096) for _ in range(64)], []
    batch[17][1234], batch[50][4000] = 1, 2
    small = shrink(lambda some: calls.append(1) or one_before_two(some), batch)
    assert [r.tolist() for r in small] == [[1], [2]] and len(calls) < 100


def test_a_length_threshold_is_found_exactly():
    small = shrink(lambda batch: any(len(r) > 128 for r in batch), [[0] * 50, [0] * 1000])
    assert [len(r) for r in small] == [129]


@pytest.mark.parametrize("bound", [1, 2, 7])
def test_the_bound_holds_and_the_result_still_fails(bound):
    calls = []
    with pytest.warns(UserWarning, match=f"max_calls={bound}"):
        small = shrink(lambda b: calls.append(1) or len(b[0]) > 40, [[0] * 99], max_calls=bound)
    assert len(calls) == bound and len(small[0]) > 40


def test_the_requests_are_not_changed():
    batch = [torch.ones(4), torch.ones(3)]
    small = shrink(lambda some: [r.zero_() for r in some], batch)
    assert all(r.all() for r in batch + small)


@pytest.mark.parametrize(
    ("batch", "message"),
    [([], "no requests"), ([[1], []], "request 1 has no"), ([3], "request 0"), ([[1]], "is false")],
)
def test_bad_input_is_named(batch, message):
    with pytest.raises(ValueError, match=message):
        shrink(one_before_two, batch)
