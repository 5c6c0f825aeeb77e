"""Hold one route against another, and cut a disagreement down to its smallest case."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch

from helpers.checks.models.lengths import Sample
from helpers.checks.models.paths import Ids, Logits
from helpers.checks.models.routes import Route
from helpers.numerics.diagnosis.batched_function import Batch, BatchedFunction
from helpers.numerics.diagnosis.isolation import Routing, Trial
from helpers.numerics.diagnosis.report import first_change
from helpers.numerics.distances import ONE_ROW, distance
from helpers.numerics.judge import ID_STEPS, Judge, Reference
from helpers.numerics.shrinking import shrink

MOST_TOKENS = 6000  # that are run while one case is cut down
MOST_CALLS = 40
ONE_VALUE = 15  # rounding leaves no logit this many limits off, in units of the median logit
FAINTER = 30  # a smaller case may show the fault this many times more faintly


class Mismatch(NamedTuple):
    """Two routes that should agree, and do not.

    Attributes:
        token: The first token of the sequence whose logits are wrong.
        error: The relative error of the worst token.
        text: The error and its limit, in words.
        limit: The error that rounding explains. It is 0 for routes that have the same shapes.
        allowed: A difference of two logits that rounding stays under, and the fault does not.
    """

    actual: Route
    expected: Route
    token: int
    error: float
    text: str
    limit: float
    allowed: float


class Referee:
    """Judges routes in one precision.

    Attributes:
        loosest: The largest error that was taken for rounding in the latest comparison.
        notes: What the experiments found that a pass rests on.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.loosest = dtype, 0.0
        self.notes: dict[str, None] = {}
        self._routed: set[Callable[..., Logits]] = set()

    def compare(
        self, actual: Route, got: Logits, expected: Route, wanted: Logits
    ) -> Mismatch | None:
        """`got` and `wanted` are what the two routes gave."""
        due = actual.rows
        first = len(actual.sample.ids) - due
        judge = Judge([got], lambda: [actual()], self.dtype, ID_STEPS["layout"])
        excess = judge.first_excess([Reference([wanted[-due:]], lambda _: [expected()[-due:]])])
        self.loosest = judge.loosest
        if not excess:
            self.notes |= dict.fromkeys(["a near-tie fell the other way"] if judge.notes else [])
            return None
        if got.shape != wanted[-due:].shape:
            return Mismatch(actual, expected, first, math.inf, excess.text, judge.loosest, 0.0)
        error = float(distance(got, wanted[-due:], self.dtype).local.max())
        token, allowed = first + excess.row, _allowed(got, wanted[-due:], judge.loosest)
        return Mismatch(actual, expected, token, error, excess.text, judge.loosest, allowed)

    def leak(self, route: Route, got: Logits, others: Ids) -> Mismatch | None:
        """Replace `other` and keep every shape. Only a router's rounding may then change a bit.

        `got` is what the route gave. It is slow to prove that a change was a router's, so that is
        done once for a path.
        """
        changed = route.on(route.sample._replace(other=others))
        if route.path in self._routed or torch.equal(changed(), got):
            return None

        def run(batch: Batch) -> Batch:
            return [route.on(route.sample._replace(other=batch[0]))()]

        subject = BatchedFunction(run, [route.sample.other])
        before, after = subject.baseline, subject.call([others])
        routing = Routing(subject, self.dtype)
        found = first_change("leak", "", after, before)
        if not found:
            return None
        if not routing.verdict(found, Trial(run, [others], list), after, before):
            self._routed.add(route.path)
            self.notes |= dict.fromkeys(routing.undecided.values())
            return None
        error = float(distance(after[0], before[0]).local.max())
        text = f"other tokens' values change the logits by {error:.2g}, with every shape the same"
        token = len(route.sample.ids) - len(after[0]) + found.token
        return Mismatch(changed, route, token, error, text, 0.0, _allowed(after[0], before[0], 1.0))

    def smallest(self, found: Mismatch) -> Mismatch:
        """Cut with a quick test, and then judge the result in full."""
        if not found.limit:
            return found
        bar = max(ONE_ROW * found.limit, min(found.error, 1.0) / FAINTER)

        def fails(sample: Sample) -> bool:
            with suppress(Exception):
                got, wanted = found.actual.on(sample)(), found.expected.on(sample)()
                due = wanted[-found.actual.on(sample).rows :]
                return got.shape != due.shape or float(distance(got, due).local.max()) > bar
            return False

        with suppress(Exception):
            sample = cut_down(found.actual, fails)
            actual, expected = found.actual.on(sample), found.expected.on(sample)
            return self.compare(actual, actual(), expected, expected()) or found
        return found


def cut_down(route: Route, fails: Callable[[Sample], bool]) -> Sample:
    """Only the parts that the route's path uses are cut, and each keeps a token."""
    sample, used = route.sample, route.arguments()
    parts = [sample.prompt, sample.rest] if "prompt" in used else [sample.ids]
    parts += [sample.other] if "other" in used else []
    calls = min(MOST_CALLS, 4 + MOST_TOKENS // len(sample.ids))

    def sample_of(kept: list[Ids]) -> Sample:
        rest = kept[1] if "prompt" in used else sample.rest[:0]
        return Sample(kept[0], rest, kept[-1] if "other" in used else sample.other)

    def whole_and_failing(kept: list[Ids]) -> bool:
        nonlocal calls
        return len(kept) == len(parts) and (calls := calls - 1) >= 0 and fails(sample_of(kept))

    return sample_of(shrink(whole_and_failing, parts, max_calls=10 * MOST_CALLS))


def _allowed(got: Logits, wanted: Logits, limit: float) -> float:
    gaps = (got.float() - wanted).masked_fill(got == wanted, 0).abs().nan_to_num(math.inf)
    sizes = wanted.float().nan_to_num(0, 0, 0).abs()
    return min(float(gaps.max()) / 4, ONE_VALUE * limit * float(sizes.median()))
