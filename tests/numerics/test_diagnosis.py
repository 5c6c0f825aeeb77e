"""Each finding has a planted fault, and the same function without the fault is its control."""

import itertools

import numpy as np
import pytest
import torch

from helpers import diagnose

WIDTH = 16
WEIGHT = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(1)).double() / 4


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def requests(request):
    return [torch.randn(length, WIDTH).to(request.param) for length in (10, 5, 22)]


def exact(x):
    """A causal layer in float64: a running mean, a product and a squashing."""
    x = x.double()
    mean = x.cumsum(0) / torch.arange(1, len(x) + 1)[:, None]
    return torch.tanh(((x + mean)[:, :, None] * WEIGHT).sum(1))


def clean(requests):
    return [exact(x).to(x.dtype) for x in requests]


def findings(run, requests, **options):
    return diagnose(run, requests, oracle=exact, **options).findings


def test_the_control_has_no_finding_and_skips_nothing(requests):
    report = diagnose(clean, requests, oracle=exact)
    assert report.ok and report.findings == report.skipped == set()


def test_noise_is_nondeterministic(requests):
    def run(batch):
        return [y + 0.01 * torch.randn_like(y) for y in clean(batch)]

    assert findings(run, requests) == {"nondeterministic"}


@pytest.mark.parametrize("period", [2, 3, 7])
def test_an_occasional_flicker_is_nondeterministic(requests, period):
    calls = itertools.count(1)

    def run(batch):
        scale = 1.01 if next(calls) % period == 0 else 1
        return [y * scale for y in clean(batch)]

    assert findings(run, requests) == {"nondeterministic"}


@pytest.mark.parametrize("memory", [0.0, 0.1])
def test_state_kept_from_earlier_calls_is_stale(requests, memory):
    state = torch.zeros(WIDTH)

    def run(batch):
        outputs = clean([x + 0.1 * state.to(x.dtype) for x in batch])
        state.copy_(memory * state + batch[0][-1])
        return outputs

    assert findings(run, requests) == {"stale-state"}


def test_a_table_that_grows_for_good_is_stale(requests):
    longest = [22]

    def run(batch):
        longest[0] = max(longest[0], *map(len, batch))
        return clean([x * 22 / longest[0] for x in batch])

    assert findings(run, requests) == {"stale-state"}


def test_an_old_buffer_masked_by_multiplying_is_stale(requests):
    buffer = torch.zeros(200, WIDTH, dtype=requests[0].dtype)

    def run(batch):
        used = sum(map(len, batch))
        buffer[:used] = torch.cat(batch)
        return [y + 0 * buffer[used] for y in clean(batch)]

    assert findings(run, requests) == {"stale-state"}


@pytest.mark.parametrize(("source", "victim"), list(itertools.permutations(range(3), 2)))
def test_a_faint_leak_is_found_between_any_pair(requests, source, victim):
    def run(batch):
        batch = list(batch)
        if len(batch) == 3:
            batch[victim] = batch[victim] + 0.002 * batch[source][-1].nan_to_num()
        return clean(batch)

    report = diagnose(run, requests, oracle=exact)
    assert report.findings == {"leak"} and not report.ok
    assert report.evidence["leak"].request == victim


def test_masking_by_multiplying_spreads_only_nan(requests):
    def run(batch):
        return [y + 0 * torch.cat(batch)[0] for y in clean(batch)]

    assert findings(run, requests) == {"nan-spread"}


def test_looking_one_token_ahead_leaks_the_future(requests):
    def run(batch):
        return clean([x + 0.01 * torch.cat([x[1:], x[-1:]]) for x in batch])

    assert diagnose(run, requests).findings == {"future-leak"}
    allowed = diagnose(run, requests, causal=False)
    assert allowed.ok and allowed.skipped == {"future-leak", "inaccurate"}


def test_another_order_of_summation_is_rounding(requests):
    def product(x, pieces):
        terms = x[:, :, None] * WEIGHT.to(x.dtype)
        return sum(part.sum(1) for part in terms.chunk(pieces, dim=1))

    def run(batch):
        return [product(x, len(batch)) for x in batch]

    report = diagnose(run, requests, oracle=lambda x: x.double() @ WEIGHT)
    assert report.findings == {"rounding"} and report.ok


def test_unmasked_left_padding_is_layout(requests):
    def run(batch):
        rows = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_side="left")
        return [y[-len(x) :] for x, y in zip(batch, clean(rows), strict=True)]

    assert findings(run, requests) == {"layout"}


def test_a_wrong_scale_is_inaccurate(requests):
    assert findings(lambda batch: [1.05 * y for y in clean(batch)], requests) == {"inaccurate"}


def test_one_wrong_token_is_inaccurate_and_named(requests):
    def run(batch):
        outputs = clean(batch)
        for y in outputs:
            y[17:18] *= 1.2
        return outputs

    found = diagnose(run, requests, oracle=exact).evidence["inaccurate"]
    assert (found.request, found.token) == (2, 17)


def test_dtype_names_the_precision_computed_in():
    def run(batch):
        return [y.float() for y in clean([x.bfloat16() for x in batch])]

    requests = [torch.randn(6, WIDTH), torch.randn(3, WIDTH)]
    assert findings(run, requests) == {"inaccurate"}
    assert findings(run, requests, dtype=torch.bfloat16) == set()


def test_an_unstable_formula_does_not_excuse_itself():
    def run(batch):
        return [(x.square().mean(1) - x.mean(1).square())[:, None] for x in batch]

    requests = [(torch.randn(n, 64) + 3000) for n in (6, 4)]
    report = diagnose(run, requests, oracle=lambda x: x.double().var(1, False, keepdim=True))
    assert "inaccurate" in report.findings


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_token_ids_are_drawn_from_the_requests(kind):
    table, seen = torch.randn(1000, WIDTH), set()

    def run(batch):
        assert all(type(ids) is type(kind([1])) for ids in batch)
        ids = torch.cat([torch.as_tensor(ids) for ids in batch])
        seen.update(ids.tolist())
        return table[ids].cumsum(0).split([len(ids) for ids in batch])

    report = diagnose(run, [kind([5, 900, 7]), kind([42, 5])])
    assert report.findings == {"leak"} and "nan-spread" in report.skipped
    assert seen == {5, 7, 42, 900}


def test_reused_buffers_and_changed_inputs_are_no_fault(requests):
    before = [x.clone() for x in requests]
    out = torch.zeros(200, WIDTH, dtype=requests[0].dtype)

    def run(batch):
        lengths = [len(x) for x in batch]
        out[: sum(lengths)] = torch.cat(clean(batch))
        batch[0].zero_()
        return out[: sum(lengths)].split(lengths)

    assert findings(run, requests) == set()
    assert all(map(torch.equal, requests, before))


def test_experiments_that_run_refuses_are_skipped(requests):
    def run(batch):
        if len(batch) != 3 or any(x.isnan().any() for x in batch):
            raise ValueError("three finite requests, please")
        return clean(batch)

    report = diagnose(run, requests, oracle=exact)
    assert report.ok and report.skipped == {"nan-spread", "rounding", "layout"}
    assert "three finite requests, please" in str(report)


def test_one_request_has_no_neighbour(requests):
    skipped = diagnose(clean, requests[:1], oracle=exact).skipped
    assert skipped == {"leak", "nan-spread", "rounding", "layout"}


@pytest.mark.parametrize(
    ("run", "requests", "message"),
    [
        (clean, [], "no requests"),
        (clean, [torch.ones(0, WIDTH)], "request 0 has no tokens"),
        (lambda batch: batch[:1], [torch.ones(2, WIDTH)] * 2, "1 outputs for 2 requests"),
        (lambda batch: [x[:, :3] for x in batch], [torch.ones(2, WIDTH)], "the oracle gives"),
    ],
)
def test_bad_input_is_named(run, requests, message):
    with pytest.raises(ValueError, match=message):
        diagnose(run, requests, oracle=exact)


def leaky(batch):
    return torch.cat(batch).cumsum(0).split([len(x) for x in batch])


def test_the_assertions_message_is_the_report():
    requests = [torch.randn(6, WIDTH), torch.randn(3, WIDTH)]
    report = diagnose(leaky, requests)
    with pytest.raises(AssertionError) as failure:
        report.assert_ok()
    assert str(failure.value) == str(report)
    for part in ("request 1, token 0", "max_abs", "try next: cut", "chapter: packed-documents"):
        assert part in str(report)
    diagnose(clean, requests).assert_ok(require=["leak", "layout"])


def test_an_assertion_can_refuse_a_skipped_experiment():
    report = diagnose(leaky, [torch.randn(6, WIDTH)])
    report.assert_ok()
    with pytest.raises(AssertionError, match="could not look for leak"):
        report.assert_ok(require=["leak"])
    with pytest.raises(ValueError, match="no finding is called 'leek'"):
        report.assert_ok(require=["leek"])


def test_a_call_that_stops_working_is_stale_state():
    slots = iter(range(3))

    def run(batch):
        next(slots)  # a pool whose slots are never given back
        return clean(batch)

    report = diagnose(run, [torch.randn(6, WIDTH)])
    assert report.findings == {"stale-state"} and "StopIteration" in str(report)
