"""Check a graphed decoder against an eager one, over a schedule of batch sizes and lengths."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from helpers.numerics.comparison import Comparison, as_tensor, compare
from helpers.numerics.diagnosis.arithmetic import ID_STEPS
from helpers.numerics.report import Report
from helpers.numerics.tolerance import allowance, relative_error

Decode = Callable[[Int[Tensor, "batch total"], int], Iterable[Any]]


class Phase(NamedTuple):
    """One call of a decoder: its batch size, its prompt's length and its final length."""

    batch: int
    prompt: int
    total: int


@dataclass(frozen=True, repr=False)
class Outcome(Report):
    """How one phase went.

    Attributes:
        phase: Its place in the schedule, from 0.
        sizes: Its batch size and lengths.
        verdict: "same", "rounding", "wrong", or "error" if the graphed decoder raised.
        step: The step at which the outputs first differ. Step 0 is the prompt's.
        row: The first row of the batch that differs at that step.
        difference: All of the graphed outputs against all of the eager ones.
        detail: The exception, the mismatch of shapes, or where rounding stops explaining it.
        error: The exception itself.
    """

    phase: int
    sizes: Phase
    verdict: str
    step: int | None = None
    row: int | None = None
    difference: Comparison | None = None
    detail: str = ""
    error: Exception | None = field(default=None, compare=False)

    @property
    def rounding(self) -> bool:
        """There is a difference, and rounding explains all of it."""
        return self.verdict == "rounding"

    def __str__(self) -> str:
        batch, prompt, total = self.sizes
        text = f"phase {self.phase} (batch {batch}, {prompt} to {total} tokens): {self.verdict}"
        if self.difference:
            text += f" from step {self.step}, row {self.row}; max_abs {self.difference.max_abs:.3g}"
        return f"{text}; {self.detail}" if self.detail else text


@dataclass(frozen=True, repr=False)
class Parity(Report):
    """The result of `check_decode`: one `Outcome` for each phase."""

    phases: tuple[Outcome, ...]

    @property
    def first(self) -> Outcome | None:
        """The first phase that differs in any way, or None if all are the same."""
        return next((outcome for outcome in self.phases if outcome.verdict != "same"), None)

    @property
    def ok(self) -> bool:
        """Rounding explains every difference."""
        return all(outcome.verdict in ("same", "rounding") for outcome in self.phases)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(str, self.phases))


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

    Args:
        eager, graphed: `decode(tokens, prompt)` reads the first `prompt` tokens of each row at
            once, then the rest one at a time. It returns a [batch, ...] output for each step.
        schedule: (batch, prompt, total) for each phase. Let the batch grow and then shrink.
        dtype: The precision computed in. The default is that of the outputs.
    """
    phases = [Phase(*phase) for phase in schedule]
    if not phases or not all(p.batch >= 1 and 1 <= p.prompt < p.total for p in phases):
        raise ValueError(
            f"a schedule needs phases with batch >= 1 and 1 <= prompt < total: {phases}"
        )
    generator, outcomes = torch.Generator().manual_seed(seed), []
    for index, phase in enumerate(phases):
        tokens = torch.randint(vocab_size, (phase.batch, phase.total), generator=generator).to(
            device
        )
        expected = _steps(eager, tokens, phase)
        if expected.ndim < 2 or expected.shape[1] != phase.batch:
            raise ValueError(f"eager gave {list(expected.shape)}, not [steps, {phase.batch}, ...]")
        try:
            actual = _steps(graphed, tokens, phase)
        except Exception as error:
            detail = f"{type(error).__name__}: {error}".removesuffix(": ").splitlines()[0]
            outcomes.append(Outcome(index, phase, "error", detail=detail, error=error))
        else:
            outcomes.append(_judge(index, phase, actual, expected, dtype or expected.dtype))
    return Parity(tuple(outcomes))


def _steps(decode: Decode, tokens: Tensor, phase: Phase) -> Shaped[Tensor, "steps batch ..."]:
    """Copied only at the end, as a caller would, so that a reused output buffer shows."""
    with torch.no_grad():
        steps = [as_tensor(step) for step in decode(tokens.clone(), phase.prompt)]
    if not steps:
        raise ValueError("the decoder returned no steps")
    return torch.stack(steps)


def _judge(
    index: int, phase: Phase, actual: Tensor, expected: Tensor, dtype: torch.dtype
) -> Outcome:
    if actual.shape != expected.shape:
        detail = f"its outputs are {list(actual.shape)}, not {list(expected.shape)}"
        return Outcome(index, phase, "wrong", detail=detail)
    if torch.equal(actual, expected.to(actual.device)):
        return Outcome(index, phase, "same")
    difference = compare(actual, expected)
    if difference.first_mismatch is None:
        return Outcome(index, phase, "same", detail="both hold NaN")
    step, row = difference.first_mismatch[:2]
    limit = allowance(dtype, ID_STEPS["layout"])
    for later in range(step, len(actual)):
        if (error := relative_error(actual[later], expected[later])) > limit:
            detail = f"step {later} has relative error {error:.2g}, past rounding's {limit:.2g}"
            return Outcome(index, phase, "wrong", step, row, difference, detail)
    return Outcome(index, phase, "rounding", step, row, difference)
