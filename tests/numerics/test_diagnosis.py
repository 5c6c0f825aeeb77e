"""Each finding has a planted bug, and the same function without the bug is its control."""

import itertools
import pickle

import numpy as np
import pytest
import torch

from helpers import diagnose
from helpers.numerics.ties import OpRecorder

WIDTH = 16
WEIGHT = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(1)).double() / 4


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def requests(request):
    return [torch.randn(length, WIDTH).to(request.param) for length in (10, 5, 22)]


def exact(x):
    """A causal layer in float64: a running mean, a matmul and a squashing."""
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


def test_another_reduction_order_is_rounding(requests):
    def matmul(x, pieces):
        terms = x[:, :, None] * WEIGHT.to(x.dtype)
        return sum(part.sum(1) for part in terms.chunk(pieces, dim=1))

    def run(batch):
        return [matmul(x, len(batch)) for x in batch]

    report = diagnose(run, requests, oracle=lambda x: x.double() @ WEIGHT)
    assert report.findings == {"rounding"} and report.ok


def test_unmasked_left_padding_is_layout(requests):
    def run(batch):
        rows = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_side="left")
        return [y[-len(x) :] for x, y in zip(batch, clean(rows), strict=True)]

    assert findings(run, requests) == {"layout"}


@pytest.mark.parametrize("scale", [0.97, 1.03, 1.05])
def test_a_wrong_scale_is_inaccurate(requests, scale):
    assert findings(lambda batch: [scale * y for y in clean(batch)], requests) == {"inaccurate"}


@pytest.mark.parametrize(
    ("name", "ulps", "ok"),
    [
        ("layout", 4, True),
        ("layout", 6, False),
        ("inaccurate", 10, True),
        ("inaccurate", 14, False),
    ],
)
def test_the_limits_for_token_ids(name, ulps, ok):
    table = torch.randn(50, 32)
    factors = 1 + ulps * torch.finfo(torch.bfloat16).eps * torch.tensor([1, -1]).repeat(16)

    def run(batch):
        exact_here = name == "layout" and len(batch) == 1
        return [table[ids] * (1 if exact_here else factors) for ids in batch]

    requests = [torch.arange(9), torch.arange(9, 14)]
    report = diagnose(run, requests, oracle=lambda ids: table[ids], dtype=torch.bfloat16)
    assert report.findings - {"rounding"} == (set() if ok else {name})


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


def test_reused_buffers_and_changed_inputs_are_no_bug(requests):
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
    in_part = {name for name, why in report.reasons.items() if why.startswith("in part")}
    assert report.ok and report.skipped - in_part == {"nan-spread", "rounding", "layout"}
    assert in_part == {"crash", "stale-state"}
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


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_value_that_is_not_finite_is_found_and_the_rest_still_runs(requests, value):
    def run(batch):
        outputs = clean(batch)
        for y in outputs:
            y[7:8, 3] = value
        return outputs

    report = diagnose(run, requests)
    assert report.findings == {"non-finite"} and "leak" not in report.skipped
    assert (report.evidence["non-finite"].request, report.evidence["non-finite"].token) == (0, 7)


def test_nothing_but_nan_is_no_agreement_with_an_oracle(requests):
    def oracle(x):
        return (0 * x) / 0

    report = diagnose(lambda batch: list(map(oracle, batch)), requests, oracle=oracle)
    assert report.findings == {"non-finite"} and {"leak", "inaccurate"} <= report.skipped
    assert "aten.div" in str(report)


def test_banned_tokens_are_no_finding_and_hide_none(requests):
    def banning(function):
        return lambda x: function(x).index_fill(1, torch.tensor([0, 1]), -torch.inf)

    def served(scale):
        return lambda batch: [banning(exact)(x).to(x.dtype) * scale for x in batch]

    assert diagnose(served(1), requests, oracle=banning(exact)).ok
    assert diagnose(served(1.1), requests, oracle=banning(exact)).findings == {"inaccurate"}


@pytest.mark.parametrize("kind", ["a sum", "a list", "an offset"])
def test_state_that_grows_with_each_call_is_stale(requests, kind):
    seen, table = [], torch.randn(9999, WIDTH)

    def run(batch):
        seen.append(batch[0].float())
        extra = {
            "a sum": lambda: 0.1 * len(seen),
            "a list": lambda: torch.sin(1000 * torch.cat(seen).sum(0)),
            "an offset": lambda: table[len(seen)],
        }[kind]()
        return clean([(x + extra).to(x.dtype) for x in batch])

    assert findings(run, requests) == {"stale-state"}


@pytest.mark.parametrize("lengths", [(22, 5), (5, 22), (20, 5, 22, 20)])
def test_a_layout_taken_from_the_first_request_is_found_in_any_order(lengths):
    def run(batch):
        blocks = -(-len(batch[0]) // 8)
        return clean([x * (torch.arange(len(x)) < 8 * blocks)[:, None] for x in batch])

    assert findings(run, [torch.randn(n, WIDTH) for n in lengths]) == {"layout"}


def test_a_bug_past_the_given_batch_size_is_found(requests):
    def run(batch):
        return clean(
            [batch[index % 4] * (index < 4) if index > 3 else x for index, x in enumerate(batch)]
        )

    assert findings(run, requests) == {"layout"}


def test_a_bug_past_the_given_lengths_is_found(requests):
    def restarts(batch):
        return [torch.cat(clean(x.split(32))) for x in batch]

    def rescales(batch):
        return clean([x * (1 + (len(x) > 32)) for x in batch])

    def overflows(batch):
        return [y / (torch.arange(len(y)) < 32)[:, None] for y in clean(batch)]

    assert findings(restarts, requests) == {"inaccurate"}
    assert diagnose(rescales, requests).findings == {"layout"}
    assert diagnose(overflows, requests).findings == {"non-finite"}


def test_the_report_says_what_was_covered_and_what_was_refused(requests):
    def run(batch):
        assert max(map(len, batch)) < 30, "too long"
        return clean(batch)

    report = diagnose(run, requests)
    assert report.ok and 'twice as long" did not run: run raised AssertionError' in str(report)
    assert "layout (in part); in 592 values of 3 requests" in report.covered
    with pytest.raises(ValueError, match="only empty outputs"):
        diagnose(lambda batch: [x[:0] for x in batch], requests)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("kind", ["clean", "leaky"])
def test_requests_keep_their_dtype(dtype, kind):
    wide = torch.complex64 if dtype.is_complex else torch.float32

    def run(batch):
        assert {x.dtype for x in batch} == {dtype}
        batch = [x.to(wide) for x in batch]
        return leaky(batch) if kind == "leaky" else [x.cumsum(0) for x in batch]

    requests = [torch.randn(n, 8, dtype=wide).to(dtype) for n in (5, 3)]
    report = diagnose(run, requests, oracle=lambda x: x.to(wide).cumsum(0))
    assert report.findings == ({"leak", "nan-spread"} if kind == "leaky" else set())
    assert not report.notes


@pytest.mark.parametrize("convert", [lambda x: x, np.asarray])
def test_requests_keep_their_strides(convert):
    def packed_rows(batch):
        return [torch.as_tensor(x).as_strided(x.shape, (8, 1)) for x in batch]

    sliced = [torch.randn(n, 24)[:, :8] for n in (5, 3)]
    for requests, ok in [(sliced, False), ([x.contiguous() for x in sliced], True)]:
        assert diagnose(packed_rows, list(map(convert, requests)), oracle=lambda x: x).ok == ok


def test_an_upcast_result_is_explained():
    def run(batch):
        return [y.float() for y in clean([x.bfloat16() for x in batch])]

    requests = [torch.randn(6, WIDTH), torch.randn(3, WIDTH)]
    assert "rounds values to bfloat16" in str(diagnose(run, requests, oracle=exact))
    report = diagnose(run, [x.bfloat16() for x in requests], oracle=exact)
    assert report.ok and "judged as torch.bfloat16" in report.notes[0]


def test_the_work_grows_about_as_the_number_of_requests():
    def operators(count):
        with OpRecorder() as watch:
            diagnose(lambda batch: batch, [torch.randn(2, 2) for _ in range(count)])
        return sum(shape.numel() for _, *shapes in watch.shapes for shape in shapes)

    assert operators(32) < 6 * operators(8)


def test_a_function_that_ignores_its_requests_has_not_been_searched_for_leaks(requests):
    report = diagnose(lambda batch: clean(requests), requests)
    assert "does run use its argument" in report.reasons["leak"]


def test_a_failing_report_pickles(requests):
    report = diagnose(leaky, requests)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_an_experiment_that_cannot_be_watched_says_why(requests):
    def run(batch):
        if torch._C._len_torch_dispatch_stack():
            raise RuntimeError("no dispatch modes here")
        return leaky(batch)

    report = diagnose(run, requests)
    assert "leak" in report.findings
    assert "could not replay the routing: run raised RuntimeError: no dispatch" in str(report)


def test_a_report_covers_only_what_ran(requests):
    report = diagnose(lambda batch: [x + torch.randn_like(x) for x in batch], requests)
    assert report.covered.startswith("non-finite, nondeterministic, stale-state; ")
