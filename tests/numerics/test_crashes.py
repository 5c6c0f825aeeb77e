"""`diagnose` reports a crash, skips a refusal or a limit, and leaves the function working."""

import copy
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from helpers import diagnose
from helpers.numerics.diagnosis import batched_function
from helpers.numerics.diagnosis.batched_function import IndexGuard, OutOfRange

POSITIONS = nn.Embedding(12, 4)


@pytest.fixture
def requests():
    return [torch.randn(length, 4) for length in (6, 3, 10)]


def clean(batch):
    return [x.cumsum(0) for x in batch]


def failing(when, fail=lambda: torch.zeros(3)[7]):
    def run(batch):
        if when([len(x) for x in batch]):
            fail()
        return clean(batch)

    return run


def raising(error):
    def fail():
        raise error

    return fail


def unpack():
    _first, _second = [1]


@pytest.mark.parametrize(
    "when",
    [
        lambda lengths: len(lengths) == 1,
        lambda lengths: lengths == [3],
        lambda lengths: 1 in lengths,
        lambda lengths: 16 in lengths,
        lambda lengths: 20 in lengths,
        lambda lengths: len(lengths) == 6,
        lambda lengths: len(lengths) > 1 and lengths[0] == min(lengths),
    ],
    ids=["alone", "one alone", "one token", "a block", "doubled", "six", "shortest first"],
)
def test_a_crash_is_found_at_any_size_or_place(requests, when):
    report = diagnose(failing(when), requests)
    assert report.findings == {"crash"} and not report
    assert "IndexError" in str(report) and "test_crashes.py" in str(report)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


@pytest.mark.parametrize(
    ("fail", "crash"),
    [
        (raising(ValueError("at least two requests")), False),
        (raising(NotImplementedError()), False),
        (raising(torch.OutOfMemoryError()), False),
        (raising(RuntimeError("broken")), True),
        (raising(AssertionError()), True),
        (unpack, True),
        (lambda: np.stack([]), True),
        (lambda: torch.cat([]), True),
    ],
)
def test_only_a_deliberate_refusal_is_a_skip(requests, fail, crash):
    report = diagnose(failing(lambda lengths: len(lengths) == 1, fail), requests)
    assert report.findings == ({"crash"} if crash else set()) and "layout" in report.skipped


def test_a_squeezed_batch_axis_is_a_crash(requests):
    def run(batch):
        rows = pad_sequence(batch, batch_first=True).cumsum(1).squeeze(0)
        return [row[: len(x)] for row, x in zip(rows, batch, strict=False)] if batch[1:] else rows

    assert diagnose(run, requests).findings == {"crash"}


def learned_positions(batch):
    return [x + POSITIONS(torch.arange(len(x))) for x in batch]


@pytest.mark.parametrize(
    "run",
    [
        learned_positions,
        failing(lambda lengths: len(lengths) > 3),
        failing(lambda lengths: sum(lengths) > 19),
        failing(lambda lengths: len(lengths) * max(lengths) > 30),
    ],
    ids=["context", "batch", "tokens", "padded tokens"],
)
def test_a_limit_that_diagnose_exceeds_is_no_crash_and_no_full_pass(requests, run):
    report = diagnose(run, requests)
    assert not report.findings
    report.assert_ok(require=["leak", "future-leak"])
    for name in ("layout", "stale-state", "crash"):
        with pytest.raises(AssertionError, match=f"could not look for {name}"):
            report.assert_ok(require=name)


def test_a_function_of_one_fixed_length_has_no_crash():
    mixing = torch.randn(6, 6).tril()
    report = diagnose(lambda batch: [mixing @ x for x in batch], list(torch.randn(2, 6, 4)))
    assert not report.findings


def test_dynamos_limit_on_recompiling_is_no_crash(requests):
    from torch._dynamo.exc import FailOnRecompileLimitHit

    run = failing(lambda lengths: lengths == [1], raising(FailOnRecompileLimitHit()))
    assert not diagnose(run, requests).findings


def test_values_outside_the_domain_are_no_crash_and_no_full_pass(requests):
    def run(batch):
        assert all(x.abs().max() < 6 for x in batch)
        return clean(batch)

    report = diagnose(run, requests)
    assert not report.findings and {"leak", "nan-spread"} <= report.skipped


def test_an_overflow_in_the_replaced_request_alone_skips_nothing(requests):
    report = diagnose(lambda batch: [x.log() for x in batch], [x.abs() for x in requests])
    report.assert_ok(require=["leak", "future-leak"])


def test_an_oracle_that_stops_at_a_length_is_a_skip_of_accuracy_alone(requests):
    def oracle(x):
        return x.cumsum(0) + 0 * POSITIONS(torch.arange(len(x)))

    assert diagnose(clean, requests, oracle=oracle).skipped == {"inaccurate"}


def test_slots_that_run_out_late_are_stale_state():
    calls = []

    def run(batch):
        calls.append(1)
        if len(calls) > 30:
            raise ValueError("no free slot")
        return clean(batch)

    assert diagnose(run, [torch.arange(6), torch.arange(3)]).findings == {"stale-state"}


@pytest.mark.parametrize(
    "use",
    [
        lambda table, index: nn.functional.embedding(index, table),
        lambda table, index: table[index],
        lambda table, index: table.T[:, index],
        lambda table, index: table.T[torch.ones(4, dtype=torch.bool), index[-1:]],
        lambda table, index: table.index_select(0, index),
        lambda table, index: table.gather(0, index[:, None]),
        lambda table, index: table.index_copy_(0, index, torch.ones(2, 4)),
        lambda table, index: table.index_put_((index,), torch.ones(4)),
    ],
)
def test_the_guard_raises_before_an_operator_gets_an_index_out_of_range(use):
    with IndexGuard():
        use(torch.zeros(12, 4), torch.tensor([0, 11]))
        with pytest.raises(OutOfRange):
            use(torch.zeros(12, 4), torch.tensor([0, 12]))


def test_on_a_gpu_no_lookup_past_the_context_is_launched(requests, monkeypatch):
    monkeypatch.setattr(batched_function, "uses_gpu", lambda: True)
    errors = set()

    def run(batch):
        try:
            return learned_positions(batch)
        except IndexError as error:
            errors.add(type(error))
            raise

    assert not diagnose(run, requests).findings and errors == {OutOfRange}


def test_running_statistics_are_left_as_one_call_leaves_them(requests):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    once = copy.deepcopy(model)
    once(torch.cat(requests))
    report = diagnose(lambda b: model(torch.cat(b)).split([len(x) for x in b]), requests)
    assert "leak" in report.findings
    torch.testing.assert_close(model.state_dict(), once.state_dict(), rtol=0, atol=0)


GLOBAL = SimpleNamespace(total=torch.ones(4))


class Server:
    __slots__ = ("array", "history", "number", "pool")

    def __init__(self):
        self.pool, self.array = torch.ones(4), np.ones(4)
        self.number, self.history = 0.0, []
        self.pool[3] = torch.nan  # memory that was never written

    def run(self, batch):
        self.pool[:3] += batch[0][0, :3]
        self.array += batch[0][0].numpy()
        self.number += float(batch[0][0, 0])
        self.history.append(batch[0][0])
        GLOBAL.total = GLOBAL.total + batch[0][0]
        return clean(batch)


def test_no_nan_is_left_in_any_state_that_run_reaches(requests):
    server = Server()
    assert diagnose(server.run, requests).ok
    assert server.pool.isnan().tolist() == [False, False, False, True]
    assert np.isfinite([*server.array, server.number]).all()
    assert torch.stack([*server.history, GLOBAL.total]).isfinite().all()


def test_a_function_that_nan_poisons_works_again_afterwards(requests):
    state = torch.ones(4)

    def run(batch):
        nonlocal state
        state = state + 0 * batch[0][0]
        return [y * state for y in clean(batch)]

    assert diagnose(run, requests).findings == {"stale-state"}
    assert torch.equal(state, torch.ones(4))


def test_looking_for_state_loads_nothing_and_keeps_a_nan_that_was_there(requests):
    class Lazy(dict):
        def items(self):
            raise ImportError

        def __getattr__(self, name):
            raise ImportError

    kept = [Lazy(), weakref.proxy(nn.Tanh()), np.nan]
    assert diagnose(lambda batch: kept and clean(batch), requests).ok and np.isnan(kept[2])
