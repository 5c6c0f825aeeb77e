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


def nudge(steps):
    steps[1][1] *= 1 + torch.finfo(steps[0].dtype).eps


def test_the_control(eager):
    result = check(eager, lambda steps: None)
    assert result.ok and result.first is None and len(result.phases) == 3


def test_a_last_bit_is_located_and_explained(eager):
    result = check(eager, nudge)
    assert (result.first.phase, result.first.step, result.first.row) == (2, 1, 1)
    assert result.first.rounding and result.ok


@pytest.mark.parametrize("factor", [1.3, float("nan")])
def test_early_rounding_does_not_excuse_a_later_fault(eager, factor):
    def change(steps):
        nudge(steps)
        steps[3][0] *= factor

    result = check(eager, change)
    assert (result.first.verdict, result.first.step) == ("wrong", 1) and not result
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
