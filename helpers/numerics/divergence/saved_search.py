"""Find the first fault in two runs that cannot be repeated.

No module can be isolated, so each output carries the rounding of all before it. A trace holds how
much each output magnifies that, and the pairs before it show how much rounding there has been.
"""

import math
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from helpers.numerics.comparison import compare
from helpers.numerics.distances import ONE_ROW, Distance, as_rows, distance
from helpers.numerics.divergence.attribution import GROWTH, Verdict, error_between, own_allowance
from helpers.numerics.divergence.first_fault import MOST_STEPS, Pair, Search
from helpers.numerics.divergence.layer_errors import Layer
from helpers.numerics.divergence.magnification import Gain
from helpers.numerics.divergence.outcome import Divergence
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.divergence.sensitivity import FP8_STEPS
from helpers.numerics.divergence.tipping import Tipping
from helpers.numerics.divergence.trace_file import SavedRun
from helpers.numerics.divergence.tracing import MODEL, Call, Place
from helpers.numerics.tensors import coarsest, is_fp8, is_inexact
from helpers.numerics.ties import MATCHED_ON, nearest_rows
from helpers.numerics.tolerance import BLIND, Tolerance, allowance
from helpers.runtime.text import counted

WHOLE_GROWTH, TOKEN_GROWTH = 3, 8
UNSTABLE = 8  # A's gain counts up to this many times B's, so that neither excuses its own formula
SPREAD = 2  # after a near-tie, most rows may be off by this many times a call's worst input
UNMEASURED = "trace A has no sensitivity, so this is by a rule of thumb that rounding can exceed"
UNSEEN = "a near-tie is not ruled out, since no choice that explains it was seen in both traces"


class SavedSearch(Search):
    """With a `tolerance`, that alone decides. Otherwise the saved sensitivity does.

    Attributes:
        level: The rounding seen so far, as the nudge in every module that would cause as much.
        largest: The largest error of a whole tensor that passed before any fault.
        loose: The tensors that passed only because of a near-tie.
        blind: Those that passed with an error so large that it says nothing.
        reshaped: Those whose shapes differ, and which were passed over.
        moved: Those that differ since a step has moved between a module and its caller.
    """

    def __init__(
        self,
        pairing: Pairing,
        stated: torch.dtype | None,
        exact: bool,
        tolerance: float | None,
        guessed: Call | None,
    ) -> None:
        super().__init__(pairing, stated, exact, guessed)
        assert isinstance(pairing.a, SavedRun) and isinstance(pairing.b, SavedRun)
        self.a, self.b, self.tolerance = pairing.a, pairing.b, tolerance
        self.tipping = Tipping(self.a, self.b)
        self.level = self.largest = self._inherited = 0.0
        self.loose: list[Place] = []
        self.blind: list[Place] = []
        self.reshaped: list[Place] = []
        self.moved: list[Place] = []
        self._from_inside: dict[Call | None, float] = defaultdict(float)

    def result(self) -> Divergence | None:
        self.suspects, found = [], False
        for pair in self.pairs:
            self.suspects.append(self._is_wrong(pair, found))
            found = found or (self.suspects[-1] and pair.a.shape == pair.b.shape)
        self._pass_over_layouts()
        if not any(self.suspects):
            return None
        first = self.suspects.index(True)
        self._note_doubts(self.pairs[first])
        self.verdicts = verdicts = self._verdicts(first)
        report = self._report(first)
        maker = verdicts[first].maker
        layers = [layer._replace(own_error=None) for layer in report.layers]
        if not report.difference:  # the shapes differ, perhaps since those of the inputs do
            layers = [x._replace(role=_role(x, maker)) for x in layers]
        return replace(
            report,
            layers=tuple(layers),
            maker=report.maker if report.difference is not None else maker and maker.module,
            from_inputs=maker is None,
        )

    def _is_wrong(self, pair: Pair, after_fault: bool) -> bool:
        call, a, b = pair.place[0], pair.a, pair.b
        if not after_fault:
            self.tipping.advance(call, pair.so_far, self.level)
        if not pair.error and not self.exact:
            return False
        if a.shape != b.shape or a.is_complex() != b.is_complex():
            return True
        found = distance(as_rows(b), as_rows(a), pair.dtype)
        wrong = self._exceeds(pair.place, b, False, found)
        if wrong and not (self.exact or self.tolerance is not None or pair.error == math.inf):
            if not after_fault and self._has_moved(pair):
                self.moved.append(pair.place)
                return False
            wrong = not self._is_tipped(pair, found)
        elif not (wrong or after_fault) and is_inexact(a.dtype):
            self._learn(pair, found)
        if is_inexact(a.dtype) and found.whole < math.inf:
            caller = self.pairing.paired_caller(call)
            self._from_inside[caller] = max(self._from_inside[caller], found.whole)
        return wrong

    def _learn(self, pair: Pair, found: Distance) -> None:
        """The level stops at one step, or an error that grows slowly would excuse itself."""
        self.largest = max(self.largest, found.whole)
        self._inherited = max(self._inherited, pair.error)
        if found.whole >= BLIND and self.tolerance is None:
            self.blind.append(pair.place)
        if (gain := self._gain(pair.place, False)) is not None:
            by_row = float((found.local / (1 + gain[1, 1:].clamp(min=gain[1, 0]))).max())
            seen = max(found.whole / (1 + float(gain[1, 0])), by_row / ONE_ROW)
            self.level = max(self.level, min(seen, allowance(pair.so_far, 1)))

    def _exceeds(self, place: Place, b: Tensor, given: bool, found: Distance | None = None) -> bool:
        call, path = place
        a = (self.a.given if given else self.a.made)[call][path]
        if self.exact:
            return not compare(b, a).equal
        if self.tolerance is not None and (is_inexact(a.dtype) or is_inexact(b.dtype)):
            return Tolerance.chosen(self.tolerance).judge(as_rows(b), as_rows(a)).wrong
        found = found or distance(as_rows(b), as_rows(a), self.dtypes[call])
        if found.worst() <= own_allowance(self.dtypes[call], b, a):
            return False
        if not (is_inexact(a.dtype) and is_inexact(b.dtype)):
            return True
        dtype = self._precision(call, given)
        limit = own_allowance(dtype, b, a)
        if (gain := self._gain(place, given)) is None:
            most = own_allowance(coarsest([dtype, self.dtypes[MODEL]]), b, a, MOST_STEPS)
            return found.worst() > min(limit + GROWTH * self._inherited, most)
        near, far = gain[0] * _step(dtype), gain[1] * self.level
        limit += GROWTH * float(near[0]) + WHOLE_GROWTH * float(far[0])
        by_row = ONE_ROW * limit + TOKEN_GROWTH * (near[1:] + far[1:])
        return found.whole > limit or bool((found.local > by_row).any())

    def _gain(self, place: Place, given: bool) -> Gain | None:
        ours = self.a.gains.get((place, given))
        theirs = None if given else self.b.gains.get((self.pairing.places[place], False))
        if ours is None or theirs is None:
            return ours
        return ours * (UNSTABLE * (1 + theirs[:, :1]) / ours[:, :1]).clamp(max=1)

    def _precision(self, call: Call, given: bool) -> torch.dtype:
        """A call's own precision, or its caller's if that has already rounded its inputs."""
        dtype, caller = self.dtypes[call], self.pairing.paired_caller(call)
        if caller is None or self.dtypes[caller] == self.dtypes[MODEL] == dtype:
            return dtype
        inputs = [*self._inputs(call).values(), *self._inputs(call.going(False)).values()]
        if given or any(error_between(b, a) > own_allowance(dtype, b, a) for a, b in inputs):
            return coarsest([dtype, self._precision(caller, False)])
        return dtype

    def _inputs(self, call: Call) -> dict[str, tuple[Tensor, Tensor]]:
        """What a call and its counterpart were given, by A's paths."""
        twin = self.pairing.calls.get(call.going(False), call).going(call.backward)
        ours, theirs = self.a.given[call], self.b.given[twin]
        return {p: (ours[p], theirs[q]) for p, q in self.pairing.inputs(call).items()}

    def _has_moved(self, pair: Pair) -> bool:
        """Whether one side's output is just what both sides hand to the next module.

        A release may move a step, such as an embedding's scale, from a caller into a module.
        """
        call = pair.place[0]
        if call.backward or not is_inexact(pair.a.dtype):
            return False
        for given in self._inputs(call).values():
            if any(map(_is_same, (pair.a, pair.b), given)):
                return False  # it did nothing, and its siblings may be given the same input
        siblings = [one for one, caller in self.a.caller.items() if caller == self.a.caller[call]]
        handed_on = [
            (_is_same(pair.a, a) != _is_same(pair.b, b), (later, path), b)
            for later in siblings[siblings.index(call) + 1 :]
            for path, (a, b) in self._inputs(later).items()
            if _is_same(pair.a, a) or _is_same(pair.b, b)
        ]
        return bool(handed_on) and all(
            by_one and not self._exceeds(place, b, True) for by_one, place, b in handed_on
        )

    def _is_tipped(self, pair: Pair, found: Distance) -> bool:
        """Whether a near-tie explains it. That spoils some rows, and they touch others."""
        (call, _), a, b = pair.place, pair.a, pair.b
        if self.tipping.reordered and a.ndim and not a.is_complex():
            if a.shape[-1] in {decision.choice.kind[1] for decision in self.a.decisions}:
                theirs, ours = (as_rows(x.double().sort().values) for x in (b, a))
                if not self._exceeds(pair.place, b, False, distance(theirs, ours)):
                    return True
            if call.module and is_inexact(a.dtype):  # tokens may be grouped by their expert
                found = distance(_in_order_of(as_rows(a), as_rows(b)), as_rows(a), pair.dtype)
                if not self._exceeds(pair.place, b, False, found):
                    return True
        if not self.tipping.at:
            return False
        if is_inexact(a.dtype):
            rows = found.rows.sort().values
            typical = float(rows[int((len(rows) - 1) * (1 - self.tipping.share) / 2)])
            errors = [
                compare(y, x).rel_l2 for x, y in self._inputs(call).values() if is_inexact(x.dtype)
            ]
            gain = self._gain(pair.place, False)
            near = max(1.0, 0.0 if gain is None else float(gain[0, 0]))
            fed = max(self._from_inside[call], *errors, 0.0)
            limit = own_allowance(pair.so_far, b, a) + near * (_step(pair.so_far) + SPREAD * fed)
            if typical > limit and self.tipping.share < 1 and not call.backward:
                return False
            if typical >= BLIND or (typical > limit and call == MODEL):  # then no row agrees
                self.blind.append(pair.place)
        self.loose.append(pair.place)
        return True

    def _pass_over_layouts(self) -> None:
        """Releases lay out an inner tensor as they like. Its shape counts only if harm follows."""
        unlike = [i for i, pair in enumerate(self.pairs) if pair.a.shape != pair.b.shape]
        results = [pair for pair in self.pairs if pair.place[0] == MODEL]
        if self.exact or any(pair.a.shape != pair.b.shape for pair in results):
            return
        for index in reversed(unlike):
            pair = self.pairs[index]
            later = (
                i for i in range(index, len(self.pairs)) if self.pairs[i].place[0] != pair.place[0]
            )
            harm = (after := next(later, None)) is None or self.suspects[after]
            regrouped = pair.a.numel() == pair.b.numel() or self.tipping.at
            if regrouped or not harm:
                self.suspects[index] = False
                self.reshaped.insert(0, pair.place)

    def _verdicts(self, first: int) -> list[Verdict]:
        """After the first fault, a call is known to make one only if all that fed it was right."""
        verdicts, fed = [], set()
        for index, (pair, wrong) in enumerate(zip(self.pairs, self.suspects, strict=True)):
            call = pair.place[0]
            maker: Call | None = call
            if index == first:
                while maker and self._was_given_an_error(maker):
                    maker = self.pairing.paired_caller(maker)
            own = wrong and not (call in fed or call.backward or self._was_given_an_error(call))
            verdicts.append(Verdict(pair.error, index == first or own, maker))
            around = self.pairing.paired_caller(call)
            while wrong and around:
                fed.add(around)
                around = self.pairing.paired_caller(around)
        return verdicts

    def _was_given_an_error(self, call: Call) -> bool:
        inputs = self._inputs(call)
        twin = self.pairing.calls.get(call.going(False), call).going(call.backward)
        firsts = [next(iter(given), None) for given in (self.a.given[call], self.b.given[twin])]
        if firsts[0] is not None and firsts[1] is not None and firsts[0] not in inputs:
            ours, theirs = self.a.given[call][firsts[0]], self.b.given[twin][firsts[1]]
            if ours.numel() != theirs.numel() and (call == MODEL or firsts[0] == firsts[1]):
                return True
        if self.tipping.at:  # then every input is off in some rows
            return False
        return any(self._exceeds((call, path), b, True) for path, (_, b) in inputs.items())

    def _note_doubts(self, pair: Pair) -> None:
        if self.exact or self.tolerance is not None:
            return
        if self.tipping.refused:
            choices = counted(self.tipping.refused, "discrete choice")
            self.notes.append(f"{choices} fell the other way, by more than a near-tie")
        elif self.largest and not self.a.gains:
            self.notes.append(UNMEASURED)
        elif self.largest and not is_inexact(pair.a.dtype):
            self.notes.append(UNSEEN)

    def _nan_origin(self) -> None:
        """That takes another run."""


def _role(layer: Layer, maker: Call | None) -> str:
    return "makes" if layer[:3] == maker else "agrees" if layer.role == "agrees" else "inherits"


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.itemsize > 1 and torch.equal(a, b)


def _in_order_of(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each of our rows, the nearest of theirs."""
    starts = (x[:, :MATCHED_ON].float().nan_to_num(0, 0, 0) for x in (ours, theirs))
    return theirs[nearest_rows(*starts)]


def _step(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (FP8_STEPS if is_fp8(dtype) else 1)
