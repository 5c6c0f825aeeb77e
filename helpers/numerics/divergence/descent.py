"""Walk back from a wrong tensor through both models' operators, to where the two part.

Only what the wrong tensor was computed from is visited, and the walk stops at any value that both
models compute. So a rewrite that arrives at the same value is never reached.
"""

import math
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import torch

from helpers.numerics.divergence.attribution import error_between, own_allowance
from helpers.numerics.divergence.dataflow import Dataflow, Value

SHARE = 3  # an error this many times smaller than another does not account for it
MINOR = 10  # an input whose error is this many times smaller than another's is not followed
NEAR = 6  # how many steps one model may be ahead of the other
GLANCE = 256
EITHER_ORDER = {"add", "mul", "maximum", "minimum", "eq", "ne"}
SAME_JOB = {"_unsafe_view": "view", "_reshape_alias": "view"}


class Parting(NamedTuple):
    """Two values that should be the same, and that no difference in their inputs accounts for.

    Attributes:
        user: The nearest operation of model B that computes with `b`.
        magnifier: The operation of model B that made a fault of what was within rounding.
    """

    a: Value
    b: Value
    user: Value | None = None
    magnifier: Value | None = None


class Descent:
    """`dtype` is the precision that the call works in."""

    def __init__(self, a: Dataflow, b: Dataflow, dtype: torch.dtype) -> None:
        self.a, self.b, self.dtype = a, b, dtype
        self.error = cache(self._error)
        self._by_shape: dict[tuple[bool, torch.Size], list[Value]] = defaultdict(list)
        for in_a, flow in ((True, a), (False, b)):
            for value in flow.values:
                self._by_shape[in_a, value.values.squeeze().shape].append(value)

    def allowed(self, a: Value, b: Value) -> float:
        return own_allowance(self.dtype, b.values, a.values)

    def partings(self, start: Parting) -> list[Parting]:
        """Follow the inputs that differ, for as long as both models apply the same operation."""
        found = self._walk(start, wary=False)
        is_clear = len({at.b for at in found}) == 1 and self.unshared(found[0], in_a=False)
        return found if is_clear else self._walk(start, wary=True)

    def _walk(self, start: Parting, wary: bool) -> list[Parting]:
        waiting, seen, found = [start], set(), []
        while waiting:
            here = waiting.pop()
            if here[:2] not in seen:
                seen.add(here[:2])
                earlier = self._past_a_cast(here) or self._differing_inputs(here)
                earlier = [] if wary and self._is_out_of_step(here) else earlier
                waiting += earlier
                found += [] if earlier else [here]
        return found

    def unshared(self, at: Parting, in_a: bool) -> list[Value]:
        """One side's value and those that it was made from, back to any that both models have."""
        waiting, seen, found = [at.a if in_a else at.b], set(), []
        while waiting:
            if (value := waiting.pop()) not in seen:
                seen.add(value)
                is_end = value in at[:2]
                if (is_end and self.is_same_step(at)) or not self.twin(value, in_a, at):
                    found.append(value)
                    waiting += value.inputs
        return sorted(found, key=lambda value: value.number)

    def is_same_step(self, at: Parting) -> bool:
        """Whether both models apply one operator to the same inputs there."""
        pairs = zip(at.a.inputs, at.b.inputs, strict=False)
        return same_operator(at.a, at.b) and all(self.agree(*pair, at) for pair in pairs)

    def overwriter(self, at: Parting) -> Value | None:
        """The operation of B that wrote over the very value that A still has."""
        value = at.b
        while value.in_place and not self.is_same_step(at):
            value, writer = value.in_place
            if self.agree(at.a, value, at):
                return writer
        return None

    def agree(self, a: Value, b: Value, at: Parting) -> bool:
        """Within rounding, and too close to account for the error at this parting."""
        return self.error(a, b) <= min(self.allowed(a, b), self.error(at.a, at.b) / SHARE)

    def twin(self, value: Value, in_a: bool, at: Parting) -> Value | None:
        """A value of the other model that is the same, as far as this parting is concerned."""
        for other in self._by_shape[not in_a, value.values.squeeze().shape]:
            a, b = (value, other) if in_a else (other, value)
            if self._could_be(a, b, at):
                return other
        return None

    def _error(self, a: Value, b: Value) -> float:
        ours, theirs = a.values.cpu(), b.values.cpu()
        if ours.shape != theirs.shape and ours.squeeze().shape == theirs.squeeze().shape:
            theirs = theirs.reshape(ours.shape)
        return error_between(theirs, ours, self.dtype)

    def _past_a_cast(self, here: Parting) -> list[Parting]:
        """A cast that only one model makes is passed, unless it adds most of the error."""
        a, b = here[:2]
        steps = [here._replace(b=b.inputs[0])] if is_cast(b) else []
        steps += [here._replace(a=a.inputs[0])] if is_cast(a) else []
        if len(steps) == 2 and a.values.dtype == b.values.dtype:
            return []
        return [one for one in steps if SHARE * self.error(*one[:2]) >= self.error(a, b)][:1]

    def _differing_inputs(self, here: Parting) -> list[Parting]:
        a, b = here[:2]
        if not (same_operator(a, b) and a.inputs) or changed_constants(a, b):
            return []
        orders = [list(zip(a.inputs, b.inputs, strict=True))]
        if _job(b) in EITHER_ORDER and b.constants.get("alpha", 1) == 1:
            orders.append(list(zip(a.inputs, b.inputs[::-1], strict=True)))
        pairs = min(orders, key=lambda order: sum(min(self.error(*p), 1.0) for p in order))
        worst = max(pairs, key=lambda pair: self.error(*pair))
        error, inherited = self.error(a, b), self.error(*worst)
        least = min(inherited, 1.0) / MINOR
        beyond = [p for p in pairs if self.error(*p) > max(self.allowed(*p), least)]
        user = here.user if b.is_view and here.user else b
        if beyond:
            return [Parting(*pair, user, here.magnifier) for pair in beyond]
        if not inherited or b.is_opaque or (SHARE * inherited < error and self._lost(a, b, error)):
            return []
        magnifies = error > self.allowed(a, b) and error > SHARE * inherited
        return [Parting(*worst, user, b if magnifies else here.magnifier)]

    def _is_out_of_step(self, at: Parting) -> bool:
        """One model had the other's value earlier, so their operators are the same by chance."""
        a, b = at[:2]
        behind = (x for x in _ancestors(a) if self._could_be(x, b, at))
        ahead = (x for x in _ancestors(b) if self._could_be(a, x, at))
        # A step that changes nothing also gives an earlier value, and is not out of step.
        return any(not any(self.agree(x, y, at) for y in b.inputs) for x in behind) or any(
            not any(self.agree(y, x, at) for y in a.inputs) for x in ahead
        )

    def _could_be(self, a: Value, b: Value, at: Parting) -> bool:
        fits = a.values.squeeze().shape == b.values.squeeze().shape
        return fits and _look_alike(a, b) and self.agree(a, b, at)

    def _lost(self, a: Value, b: Value, error: float) -> bool:
        """Whether one model's dtype cannot hold the other's result any better than this."""
        stored = (x.values.cpu().to(y.values.dtype) for x, y in ((a, b), (b, a)))
        losses = map(error_between, stored, (a.values.cpu(), b.values.cpu()))
        return SHARE * max(losses) >= error


def same_operator(a: Value, b: Value) -> bool:
    return bool(a.operation) and _job(a) == _job(b) and len(a.inputs) == len(b.inputs)


def changed_constants(a: Value, b: Value) -> list[str]:
    """The arguments that differ. An axis may be counted from either end."""

    def plain(value: Value, key: str) -> object:
        given = value.constants.get(key)
        if key.startswith("dim") and value.inputs and given is not None:
            axes = max(1, value.inputs[0].values.ndim + (_job(value) in ("unsqueeze", "stack")))
            return [n % axes for n in given] if isinstance(given, list) else given % axes
        if key == "size" and value.is_view:
            return value.values.shape
        return "nan" if isinstance(given, float) and math.isnan(given) else given

    return [key for key in a.constants | b.constants if plain(a, key) != plain(b, key)]


def is_cast(value: Value) -> bool:
    alike = len(value.inputs) == 1 and value.inputs[0].values.shape == value.values.shape
    return alike and _job(value) in ("_to_copy", "copy")


def _ancestors(value: Value) -> list[Value]:
    """The values that it was made from, as far as a few steps back."""
    found, last = dict[Value, None](), [value]
    for _ in range(NEAR):
        last = [one for later in last for one in later.inputs if one not in found]
        found |= dict.fromkeys(last)
    return list(found)


def _job(value: Value) -> str:
    name = value.operation.removeprefix("aten.").removesuffix("_")
    return SAME_JOB.get(name, name)


def _look_alike(a: Value, b: Value) -> bool:
    """A quick look at a few values, which spares most pairs the full comparison."""
    if a.values.is_complex() or b.values.is_complex():
        return True
    ours, theirs = (x.values.squeeze() for x in (a, b))
    while ours.ndim > 1:
        ours, theirs = ours[-1], theirs[-1]
    ours, theirs = (x.reshape(-1)[:GLANCE].cpu().double().clamp(-1e4, 1e4) for x in (ours, theirs))
    return not bool((ours - theirs).norm() > ours.norm() / 2 + 1e-4)
