"""Check a graphed decoder against an eager one, over a schedule of batch sizes and lengths."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from helpers.checks.parity import Outcome, Parity, Phase
from helpers.numerics.comparison import compare
from helpers.numerics.judge import ID_STEPS, Judge, Reference
from helpers.numerics.tensors import as_tensor, first_bad_row, require_float_dtype
from helpers.numerics.tolerance import BLIND
from helpers.numerics.working_dtype import working_dtype
from helpers.runtime.text import counted

Decode = Callable[[Int[Tensor, "batch total"], int], Iterable[Any]]
Steps = list[Shaped[Tensor, "batch ..."]]


def check_decode(
    eager: Decode,
    graphed: Decode,
    schedule: Sequence[tuple[int, int, int]],
    *,
    vocab_size: int,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    seed: int = 0,
) -> Parity:
    """Run both decoders through the schedule, in order, on the same random tokens.

    Only when the whole schedule has run are phases in doubt run again, as experiments.

    Args:
        eager, graphed: `decode(tokens, prompt)` reads the first `prompt` tokens of each row at
            once, then the rest one at a time. It returns a [batch, ...] output for each step.
        schedule: (batch, prompt, total) for each phase. Let the batch grow and then shrink.
        dtype: The precision computed in. The default is that of the eager outputs, or the half
            precision that they turn out to come from.
    """
    require_float_dtype(dtype)
    phases = [Phase(*phase) for phase in schedule]
    if not phases or not all(p.batch >= 1 and 1 <= p.prompt < p.total for p in phases):
        raise ValueError(
            f"a schedule needs phases with batch >= 1 and 1 <= prompt < total: {phases}"
        )
    generator, results = torch.Generator().manual_seed(seed), []
    for index, phase in enumerate(phases):
        shape = phase.batch, phase.total
        tokens = torch.randint(vocab_size, shape, generator=generator).to(device)
        right = partial(_right_steps, eager, tokens, phase)
        results.append(_run(index, phase, right, partial(_steps, graphed, tokens, phase)))
    doubts = [result for result in results if isinstance(result, _Doubt)]
    note = ""
    if doubts and dtype is None:
        dtype, note = working_dtype(doubts[0].expected, doubts[0].eager)
    outcomes = [r if isinstance(r, Outcome) else r.judged(dtype or torch.float64) for r in results]
    return Parity(tuple(outcomes), (note,) if note else ())


@dataclass
class _Doubt:
    """A phase whose outputs differ, with the calls that make them again."""

    outcome: Outcome
    expected: Steps
    actual: Steps
    eager: Callable[[], Steps]
    graphed: Callable[[], Steps]

    def judged(self, dtype: torch.dtype) -> Outcome:
        judge = Judge(self.actual, self.graphed, dtype, ID_STEPS["layout"])
        excess = judge.first_excess([Reference(self.expected, lambda seed: self.eager())])
        if excess:
            detail = f"step {excess.part} has {excess.text}"
            step, row = excess.part, excess.row
            return replace(self.outcome, verdict="wrong", step=step, row=row, detail=detail)
        if judge.loosest >= BLIND:
            detail = f"{dtype} explains a relative error of {judge.loosest:.2g} here"
            return replace(self.outcome, verdict="undecided", detail=detail)
        limit = f"an error under {judge.loosest:.2g} may pass"
        return replace(self.outcome, detail="; ".join([limit, *judge.notes]))


def _run(
    index: int, phase: Phase, eager: Callable[[], Steps], graphed: Callable[[], Steps]
) -> Outcome | _Doubt:
    expected = eager()
    outcome = partial(Outcome, index, phase, steps=len(expected))
    try:
        actual = graphed()
    except Exception as error:
        detail = f"{type(error).__name__}: {error}".removesuffix(": ").splitlines()[0]
        return outcome("error", detail=detail, error=error, steps=0)
    shapes = [[len(steps), *steps[0].shape] for steps in (actual, expected)]
    if shapes[0] != shapes[1]:
        return outcome("wrong", detail=f"its outputs are {shapes[0]}, not {shapes[1]}", steps=0)
    for step, output in enumerate(expected):
        if (row := first_bad_row(output)) is not None:
            detail = f"the eager decoder's step {step} holds NaN or infinity, in row {row}"
            return outcome("non-finite", step, row, detail=detail)
    difference = compare(torch.stack(actual), torch.stack(expected))
    if difference.first_mismatch is None:
        return outcome("same")
    step, row = difference.first_mismatch[:2]
    return _Doubt(outcome("rounding", step, row, difference), expected, actual, eager, graphed)


def _steps(decode: Decode, tokens: Tensor, phase: Phase) -> Steps:
    """Copied only at the end, as a caller would, so that a reused output buffer shows."""
    with torch.no_grad():
        steps = [as_tensor(step) for step in decode(tokens.clone(), phase.prompt)]
    if not steps:
        raise ValueError("the decoder returned no steps")
    return list(torch.stack(steps))


def _right_steps(eager: Decode, tokens: Tensor, phase: Phase) -> Steps:
    """Copied as they come, or a buffer that both decoders reuse would hide all but the last."""

    def copied(tokens: Tensor, prompt: int) -> Iterable[Tensor]:
        given = eager(tokens, prompt)
        if isinstance(given, Sequence):
            places = {step.data_ptr() for step in given if isinstance(step, Tensor)}
            if len(given) > 1 and len(places) == 1 and given[0].numel():
                raise ValueError(f"eager's {counted(len(given), 'step')} are all one buffer")
        return [as_tensor(step).clone() for step in given]

    steps = _steps(copied, tokens, phase)
    if steps[0].ndim < 1 or len(steps[0]) != phase.batch or not steps[0].numel():
        shape = [len(steps), *steps[0].shape]
        raise ValueError(f"eager gave {shape}, not [steps, {phase.batch}, ...] with values in it")
    if len(steps) < phase.total - phase.prompt - 1:
        raise ValueError(
            f"eager gave {counted(len(steps), 'step')} from {phase.prompt} to {phase.total} "
            "tokens, so the rest would not be compared; return one output for each decode step"
        )
    return steps
