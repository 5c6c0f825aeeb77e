"""Go through the paired tensors of two runs, and find the first that rounding does not explain."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from helpers.numerics.comparison import compare
from helpers.numerics.distances import as_rows, row_errors
from helpers.numerics.divergence import blame
from helpers.numerics.divergence.attribution import (
    GROWTH,
    OWN_STEPS,
    Isolated,
    Verdict,
    error_between,
    own_allowance,
)
from helpers.numerics.divergence.layer_errors import Layer
from helpers.numerics.divergence.outcome import Divergence
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.divergence.precisions import precisions
from helpers.numerics.divergence.tracing import Call, Place, Trace
from helpers.numerics.nonfinite import NonFinite
from helpers.numerics.tensors import coarsest, first_bad_row, is_inexact

MOST_STEPS = 32  # the most that rounding explains without an experiment to vouch for it
MOST_ROWS, LEAP = 0.2, 30  # an error of most rows that is this large, and this many times the last
GUESSED = "the two modules were paired by their inputs; names= pairs them for certain"


class Pair(NamedTuple):
    """One tensor of one call, in both models. `so_far` is the coarsest dtype up to that call."""

    place: Place
    a: Tensor
    b: Tensor
    error: float
    dtype: torch.dtype
    so_far: torch.dtype

    def is_suspect(self, exact: bool) -> bool:
        if exact:
            return self.error > 0 or not compare(self.b, self.a).equal
        return self.error > own_allowance(self.dtype, self.b, self.a)

    def is_gross(self) -> bool:
        return self.error > own_allowance(self.so_far, self.b, self.a, MOST_STEPS)

    def is_out_of_nowhere(self, inherited: float) -> bool:
        """Gross with no error before it, or wrong in most rows, which no tipped threshold is."""
        if not inherited or self.a.shape != self.b.shape:
            return not inherited and self.is_gross()
        typical = float(row_errors(as_rows(self.b), as_rows(self.a)).median())
        return typical > max(MOST_ROWS, LEAP * inherited)

    def jumps_from(self, inherited: float) -> bool:
        return (
            self.error > own_allowance(self.so_far, self.b, self.a, OWN_STEPS) + GROWTH * inherited
        )


def first_fault(pairing: Pairing, stated: torch.dtype | None, exact: bool) -> Divergence | None:
    """The first fault of two live models, which can be run again to judge it."""
    return placed(pairing, lambda guessed: Search(pairing, stated, exact, guessed).result())


def placed(
    pairing: Pairing, search: Callable[[Call | None], Divergence | None]
) -> Divergence | None:
    """Where unpaired modules ran before the fault, it is looked for among those too."""
    found = search(None)
    if found is None or found.backward:
        return found
    if (guess := blame.guess_counterparts(pairing, Call(found.module, found.call))) is None:
        return found
    pairing.add(*guess, by_name=False)
    pairing.by_value[guess[0]] = guess[1]
    return search(guess[0]) or found


class Search:
    """Holds each pair against its allowance, and judges those beyond it by experiment."""

    def __init__(
        self, pairing: Pairing, stated: torch.dtype | None, exact: bool, guessed: Call | None = None
    ) -> None:
        self.pairing, self.exact, self.guessed = pairing, exact, guessed
        self.dtypes = precisions(pairing, stated)
        self.pairs = self._pairs()
        self.suspects = [pair.is_suspect(exact) for pair in self.pairs]
        self.verdicts: list[Verdict] | None = None
        self.notes: list[str] = []

    def result(self) -> Divergence | None:
        if not any(self.suspects):
            return None
        with suppress(Exception):  # a model may not survive having its outputs replaced
            pairing = self.pairing
            isolated = Isolated(pairing.a, pairing.b.run, self.dtypes, self.exact, pairing)
            self.verdicts = [isolated.verdict(*pair.place) for pair in self.pairs]
            self.notes += isolated.notes
        first = self.suspects.index(True) if self.exact else self._first()
        return None if first is None else self._report(first)

    def _pairs(self) -> list[Pair]:
        pairing, pairs, so_far = self.pairing, [], torch.float64
        for call, outputs in pairing.a.made.items():
            for path, ours in outputs.items():
                if (call, path) in pairing.places:
                    theirs = pairing.from_b(pairing.b, (call, path))
                    assert theirs is not None
                    dtype = self.dtypes[call]
                    so_far = coarsest([so_far, dtype])
                    error = error_between(theirs, ours, dtype)
                    pairs.append(Pair((call, path), ours, theirs, error, dtype, so_far))
        return pairs

    def _first(self) -> int | None:
        inherited = 0.0
        for index, pair in enumerate(self.pairs):
            verdict = self.verdicts[index] if self.verdicts else None
            if self.suspects[index] and self._is_fault(pair, verdict, inherited):
                return index
            inherited = max(inherited, pair.error)
        return None

    def _is_fault(self, pair: Pair, verdict: Verdict | None, inherited: float) -> bool:
        """By experiment, or if that could not run, by a rule of thumb."""
        if verdict is None:
            return pair.jumps_from(inherited) or pair.is_gross() or not is_inexact(pair.a.dtype)
        if verdict.faulty or not pair.jumps_from(inherited) or verdict.own_error > pair.error / 2:
            return verdict.faulty
        # The error appeared here in the first run, and the experiment did not show it.
        repeated = self.pairing.from_b(self._second_run, pair.place)
        if repeated is not None and error_between(repeated, pair.a, pair.dtype) < pair.error / 4:
            self.notes.append("it did not happen again when model B ran a second time")
            return True
        return not self.notes and pair.is_out_of_nowhere(inherited)

    @cached_property
    def _second_run(self) -> Trace:
        return Trace(self.pairing.b.run)

    def _report(self, first: int) -> Divergence:
        pairs, found = self.pairs, self.pairs[first]
        (call, path), comparable = found.place, found.a.shape == found.b.shape
        comparable = comparable and found.a.is_complex() == found.b.is_complex()
        verdicts = self.verdicts = self.verdicts if comparable else None
        maker = self._maker(found, verdicts[first].maker if verdicts else None)
        later = [i for i in range(first, len(pairs)) if self.suspects[i]]
        wrong = {pairs[i].place[0] for i in later}
        own = {verdicts[i].maker for i in later if verdicts[i].faulty} if verdicts else {call}
        makers = own - {verdicts[first].maker if verdicts else None} | {maker}
        indices: dict[Call, list[int]] = {}
        for index, pair in enumerate(pairs):
            indices.setdefault(pair.place[0], []).append(index)
        layers = tuple(
            Layer(
                *one,
                error=max(pairs[i].error for i in own_pairs),
                own_error=max(verdicts[i].own_error for i in own_pairs) if verdicts else None,
                role="makes" if one in makers else "inherits" if one in wrong else "agrees",
            )
            for one, own_pairs in indices.items()
        )
        before = [pair.place[0] for pair in pairs[:first]]
        agreed = dict.fromkeys(one.module for one in before if one.backward == call.backward)
        return Divergence(
            module=call.module,
            call=call.number,
            output=path,
            difference=compare(found.b, found.a) if comparable else None,
            agreed=tuple(name for name in agreed if name != call.module),
            backward=call.backward,
            maker=maker.module if maker else None,
            layers=layers,
            module_b=self.pairing.calls.get(call.going(False), call).module,
            notes=tuple(self.notes),
        )

    def _maker(self, found: Pair, maker: Call | None) -> Call | None:
        """The experiment's answer, or a cause that lies further back."""
        pairing, call = self.pairing, found.place[0]
        from_b = {twin: ours for ours, twin in pairing.calls.items()}
        if call == self.guessed:
            self.notes.append(GUESSED)
        for side, trace, place in [
            ("A", pairing.a, found.place),
            ("B", pairing.b, pairing.places[found.place]),
        ]:
            if place in trace.absent:
                self.notes.append(f"model {side} gives no gradient for it")
        new_nan = found.error == math.inf and _has_nan(found.b) and not _has_nan(found.a)
        if new_nan and (origin := self._nan_origin()):
            self.notes.append(str(origin))
            source = from_b.get(Call(origin.module, 0))
            return source.going(origin.backward) if source else maker
        if maker and (culprit := blame.overwriter(pairing, maker)):
            twin, known = culprit
            unseen = "" if known else ", unseen by autograd"
            self.notes.append(f"in model B, {twin.module} overwrites its input{unseen}")
            if call.backward and not known and twin in from_b:
                return from_b[twin]
        return maker

    def _nan_origin(self) -> NonFinite | None:
        return blame.nan_origin(self.pairing.b)


def _has_nan(values: Tensor) -> bool:
    return first_bad_row(values.reshape(1, -1)) is not None
