import math
import pickle

import pytest
import torch

from helpers import check_decode

SCHEDULE = [(1, 4, 8), (3, 4, 12), (2, 4, 9)]


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def eager(request):
    table = torch.randn(50, 32).to(request.param)
    return lambda tokens, prompt: list(table[tokens].cumsum(1)[:, prompt - 1 : -1].unbind(1))


def check(eager, change):
    """`change` edits the steps of the last phase."""

    def graphed(tokens, prompt):
        steps = eager(tokens, prompt)
        return (change(steps) or steps) if len(tokens) == 2 else steps

    return check_decode(eager, graphed, SCHEDULE, vocab_size=50)


def off_by_a_ulp(steps):
    steps[1][1] *= 1 + torch.finfo(steps[0].dtype).eps


def test_the_control(eager):
    result = check(eager, lambda steps: None)
    assert result.ok and result.first is None and len(result.phases) == 3


def test_a_last_bit_is_located_and_explained(eager):
    result = check(eager, off_by_a_ulp)
    assert (result.first.phase, result.first.step, result.first.row) == (2, 1, 1)
    assert result.first.rounding and result.ok


@pytest.mark.parametrize("factor", [1.3, float("nan")])
def test_early_rounding_does_not_excuse_a_later_bug(eager, factor):
    def change(steps):
        off_by_a_ulp(steps)
        steps[3][0] *= factor

    result = check(eager, change)
    assert (result.first.verdict, result.first.step) == ("wrong", 3) and not result
    assert "step 3 has relative error" in str(result)


def test_missing_steps_and_exceptions_are_verdicts(eager):
    assert "not [5, 2, 32]" in check(eager, lambda steps: steps[1:]).first.detail
    crashed = check(eager, lambda steps: 1 / 0).first
    assert (crashed.phase, crashed.verdict, type(crashed.error)) == (2, "error", ZeroDivisionError)


def test_a_generator_that_reuses_its_buffer_is_caught(eager):
    def graphed(tokens, prompt):
        steps = eager(tokens, prompt)
        buffer = steps[0].clone()
        yield from map(buffer.copy_, steps)

    assert check_decode(eager, graphed, SCHEDULE, vocab_size=50).first.verdict == "wrong"


@pytest.mark.parametrize("schedule", [[], [(0, 1, 2)], [(1, 4, 4)]])
def test_a_schedule_that_tests_nothing_is_refused(schedule):
    with pytest.raises(ValueError, match="schedule"):
        check_decode(None, None, schedule, vocab_size=5)


def test_decoders_that_both_stop_after_the_prefill_do_not_pass(eager):
    def prefill(tokens, prompt):
        return eager(tokens, prompt)[:1]

    with pytest.raises(ValueError, match="one output for each decode step"):
        check_decode(prefill, prefill, SCHEDULE, vocab_size=50)


def test_the_first_failing_phase_comes_before_an_earlier_rounding(eager):
    def graphed(tokens, prompt):
        steps = eager(tokens, prompt)
        steps[0][0] *= 1 + torch.finfo(steps[0].dtype).eps
        steps[2][-1] *= 2 if len(tokens) == 3 else 1
        return steps

    result = check_decode(eager, graphed, SCHEDULE, vocab_size=50)
    assert (result.first.phase, result.first.step, result.first.row) == (1, 2, 2)
    assert result.findings == {"rounding", "wrong"}
    with pytest.raises(AssertionError, match="wrong from step 2, row 2"):
        result.assert_ok()


@pytest.mark.parametrize(("value", "ok"), [(math.nan, False), (math.inf, False), (-math.inf, True)])
def test_a_value_that_is_not_finite_in_both_passes_only_as_a_mask(eager, value, ok):
    def both(tokens, prompt):
        steps = eager(tokens, prompt)
        steps[2][0, 5] = value
        return steps

    result = check_decode(both, both, SCHEDULE, vocab_size=50)
    assert result.ok == ok and result.skipped == (set() if ok else {0, 1, 2})


def test_a_buffer_that_both_decoders_reuse_hides_nothing(eager):
    def reusing(tokens, prompt):
        steps = eager(tokens, prompt)
        yield from map(steps[0].clone().copy_, steps)

    assert not check_decode(reusing, reusing, SCHEDULE, vocab_size=50).ok
    with pytest.raises(ValueError, match="one buffer"):
        check_decode(lambda *a: list(reusing(*a)), eager, SCHEDULE, vocab_size=50)


def attention(store=lambda values: values, drop=0, dtype=torch.float32):
    """A one-head decoder. `store` is what its cache does to keys and values."""
    table = torch.randn(50, 32, generator=torch.Generator().manual_seed(0)).to(dtype)

    def decode(tokens, prompt):
        for n in range(prompt, tokens.shape[1]):
            kept = store(table[tokens[:, drop:n]])
            weights = (table[tokens[:, n - 1 : n]] @ kept.mT / 16).softmax(-1)
            yield (weights @ kept)[:, 0]

    return decode


def in_int8(values):
    scale = values.abs().amax(-1, keepdim=True) / 127
    return (values / scale).round().to(torch.int8) * scale


def in_fp8(values):
    return values.to(torch.float8_e4m3fn).to(values.dtype)


@pytest.mark.parametrize("store", [in_int8, in_fp8])
def test_a_quantised_cache_is_named_only_if_it_explains_the_error(store):
    def report(**options):
        return check_decode(attention(), attention(**options), SCHEDULE, vocab_size=50)

    assert not report(store=store).ok
    assert "quantised cache" in str(report(store=store)) and "is gone" in str(report(store=store))
    assert "the error remains" in str(report(store=store, drop=1))
    assert "quantised" not in str(report(drop=1))
    stated = dict(vocab_size=50, dtype=torch.float8_e4m3fn)
    assert check_decode(attention(), attention(store), SCHEDULE, **stated).first.verdict != "wrong"


@pytest.mark.parametrize("after", [lambda x: x, lambda x: x.log_softmax(-1)])
def test_upcast_outputs_are_judged_in_the_precision_that_made_them(after):
    def upcast(decode):
        return lambda *arguments: [after(step.float()) for step in decode(*arguments)]

    def report(**options):
        right, other = (attention(dtype=torch.bfloat16, **o) for o in ({}, options))
        return check_decode(upcast(right), upcast(other), SCHEDULE, vocab_size=50)

    rounded = report(store=lambda values: values * 3 / 3)
    assert rounded.findings == {"rounding"} and "upcast" in str(rounded)
    assert not report(drop=1).ok


@pytest.mark.parametrize(
    "lossless",
    [
        lambda: torch.zeros(4, dtype=torch.uint8).copy_(torch.ones(4, dtype=torch.uint8)),
        lambda: torch.ones(4, 4).tril().to(torch.uint8),
        lambda: torch.ones(4).half(),
        lambda: torch.arange(4.0).round(),
    ],
    ids=["bytes", "a mask", "a short constant", "whole numbers"],
)
def test_a_cast_that_loses_nothing_is_not_called_quantisation(lossless):
    def store(values):
        lossless()
        return values * 1.01

    report = check_decode(attention(), attention(store), SCHEDULE, vocab_size=50)
    assert report.findings == {"wrong"} and "rounds values" not in str(report)


def test_a_quantised_buffer_is_named_but_not_blamed():
    def store(values):
        return torch.empty_like(values, dtype=torch.float8_e4m3fn).copy_(values).float()

    text = str(check_decode(attention(), attention(store), SCHEDULE, vocab_size=50))
    assert "rounds values to float8_e4m3fn" in text and "could not be switched off" in text


@pytest.mark.parametrize(("ulps", "ok"), [(4, True), (6, False)])
def test_an_error_that_points_every_way_may_be_five_ulps(ulps, ok):
    table = torch.randn(50, 32)

    def decoder(size):
        factors = 1 + size * torch.tensor([1, -1]).repeat(16)
        return lambda tokens, prompt: [table[ids] * factors for ids in tokens.T[prompt:]]

    wrong = decoder(ulps * torch.finfo(torch.bfloat16).eps)
    assert check_decode(decoder(0), wrong, SCHEDULE, vocab_size=50, dtype=torch.bfloat16).ok == ok


def test_the_report_leads_with_its_verdict_and_ends_with_the_versions(eager):
    for change, verdict in [
        (lambda steps: None, "ok: no findings"),
        (off_by_a_ulp, "ok: rounding"),
        (lambda steps: steps[1:], "NOT OK: wrong"),
    ]:
        lines = str(check(eager, change)).splitlines()
        assert lines[0] == verdict and lines[-1].startswith("versions: torch")


def test_a_phase_in_which_rounding_would_explain_anything_does_not_pass():
    stated = dict(vocab_size=50, dtype=torch.float8_e4m3fn)
    report = check_decode(attention(), attention(in_fp8), SCHEDULE, **stated)
    assert not report and report.skipped == {0, 1, 2}
    assert str(report).startswith("NOT OK: undecided")


class TakesTwoArguments(Exception):
    """It pickles, but does not unpickle."""

    def __init__(self, layer, slot):
        super().__init__(f"layer {layer} has no slot {slot}")


@pytest.mark.parametrize("error", [KeyError(3), TakesTwoArguments(1, 2), OSError(lambda: 0)])
def test_the_report_pickles_whatever_the_decoder_raised(eager, error):
    def fail(steps):
        raise error

    report = check(eager, fail)
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(report))))
    assert report.first.error is error and loaded.to_json() == report.to_json()
    assert isinstance(loaded.first.error, KeyError) == isinstance(error, KeyError)


def test_a_noise_run_that_fails_excuses_nothing_and_says_why(eager):
    calls = []

    def only_once(tokens, prompt):
        calls.append(1)
        if len(calls) > 1:
            raise RuntimeError("the pool is empty")
        return eager(tokens, prompt)

    def graphed(tokens, prompt):
        return [1.03 * step for step in eager(tokens, prompt)]

    report = check_decode(only_once, graphed, SCHEDULE[:1], vocab_size=50)
    assert not report and "could not measure the noise: RuntimeError: the pool" in str(report)
