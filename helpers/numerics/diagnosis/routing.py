"""Tell a leak from the rounding of a mixture of experts.

Other tokens' values decide how many rows each expert gets, and a product of another height may
round differently. So a correct model's output can change with a neighbour's values. The experiment
that decides is to replace those values again, and hold every choice of expert as it was.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from helpers.numerics.diagnosis.batched_function import Batch, Request, Subject, widened
from helpers.numerics.diagnosis.finding import DiagnosisFinding, first_change
from helpers.numerics.judge import ID_STEPS, Judge, Reference
from helpers.numerics.ties import OpRecorder, Steer, replaying

LOUDER = 64


class Trial(NamedTuple):
    """A batch with replaced values, how to run it, and the part of its outputs that must stay."""

    run: Callable[[Batch], Batch]
    batch: Batch
    watched: Callable[[Batch], Batch]


class Routing:
    """Judges each change that replaced values made.

    Attributes:
        responds: Whether any output at all has changed.
        rounding: A change that was rounding, if there was one.
        undecided: For each finding that a change could have been, why that stays open.
    """

    def __init__(self, subject: Subject, dtype: torch.dtype) -> None:
        self.subject, self.dtype = subject, dtype
        self.responds = False
        self.rounding: DiagnosisFinding | None = None
        self.undecided: dict[str, str] = {}
        self._unchanged: dict[Callable[[Batch], Batch], tuple[OpRecorder, Batch]] = {}

    def replacements(self, name: str) -> Iterator[Callable[[Request], Request]]:
        """The subject's, and where those leave it open, some that tend to keep the routing."""
        yield from self.subject.replacements()
        if name in self.undecided:
            yield lambda request: widened(request).roll(1, 0).to(request.dtype)
        if name in self.undecided and self.subject.floats:
            yield lambda request: (LOUDER * widened(request)).to(request.dtype)

    def verdict(
        self, found: DiagnosisFinding, trial: Trial, actual: Batch, before: Batch
    ) -> DiagnosisFinding | None:
        """The finding, unless it is as small as rounding and may have come through the routing."""
        try:
            direct = self._reaches_directly(trial)
        except Exception:  # it cannot be watched, so nothing is excused
            return found
        if direct or self._beyond_rounding(trial, actual, before):
            return found
        if direct is None:
            self.undecided[found.name] = (
                "outputs changed by no more than rounding, in a run whose shapes depend on the "
                "values or cannot be seen, so a leak that small is not ruled out"
            )
            said = found.experiment
        else:
            said = f"{found.experiment}; with the choices of expert held, no bit changed"
        self.rounding = self.rounding or replace(found, name="rounding", experiment=said)
        return None

    def _reaches_directly(self, trial: Trial) -> bool | None:
        """Whether the change remains when all is routed as before. None if that cannot be done."""
        if not self.subject.returns_tensors:
            return None
        if trial.run not in self._unchanged:
            self._unchanged[trial.run] = _watched(trial.run, self.subject.requests)
        usual, before = self._unchanged[trial.run]
        free, _ = _watched(trial.run, trial.batch)
        if free.shapes == usual.shapes and all(
            torch.equal(a.picked, b.picked)
            for a, b in zip(free.choices, usual.choices, strict=True)
        ):
            return True
        held, outputs = _watched(trial.run, trial.batch, replaying(usual.choices))
        if held.shapes != usual.shapes:
            return None
        return first_change("leak", "", trial.watched(outputs), trial.watched(before)) is not None

    def _beyond_rounding(self, trial: Trial, actual: Batch, before: Batch) -> bool:
        """An expert that drops tokens when it is full leaks through the routing alone."""
        subject = self.subject

        def unchanged(seed: int | None) -> Batch:
            return trial.watched(trial.run(subject.nudged(subject.requests, self.dtype, seed)))

        steps = 1 if subject.floats else ID_STEPS["layout"]
        judge = Judge(actual, lambda: trial.watched(trial.run(trial.batch)), self.dtype, steps)
        return judge.first_excess([Reference(before, unchanged)]) is not None


def _watched(
    run: Callable[[Batch], Batch], batch: Batch, steer: Steer | None = None
) -> tuple[OpRecorder, Batch]:
    with OpRecorder(steer) as watch:
        return watch, run(batch)
