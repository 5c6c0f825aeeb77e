"""Find the operator at which two dataflow graphs diverge.

The search walks back from the wrong tensor through both graphs, and stops at any value that both
compute. So it never reaches a rewrite that arrives at the same value. It knows nothing of modules.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from helpers.numerics.divergence import messages
from helpers.numerics.divergence.judging import OWN_ULPS, distance_between
from helpers.numerics.divergence.matching import are_close
from helpers.numerics.divergence.messages import Culprit, Mismatch
from helpers.numerics.divergence.op_graph import (
    OpGraph,
    StopGradient,
    Value,
    ValueHook,
    locate_write,
)
from helpers.numerics.report import noting_failure
from helpers.numerics.tensors import is_fp8, overwrite
from helpers.numerics.tolerance import Tolerance

EXPLAINS = 3  # an error more than this many times smaller than another does not explain it
NEGLIGIBLE = 10  # an input whose error is this many times smaller than another's is not followed
MAX_LAG = 6  # how many operators one graph may be ahead of the other
MAX_PATCHES, MAX_WATCHPOINTS = 12, 3  # each costs one run of model B
SAMPLE_SIZE = 256
COMMUTATIVE = {"add", "mul", "maximum", "minimum", "eq", "ne"}
ONE_SIDED = "only one model computes this tensor"
NOT_REPRODUCED = "the difference did not reproduce while the operators were recorded"


class Recording(NamedTuple):
    """One run's graph, and the tensor to explain. That is None if the run did not compute it."""

    graph: OpGraph
    target: Value | None


def find_operation(
    a: Recording,
    record_b: Callable[[ValueHook | None], Recording],
    dtype: torch.dtype,
    error: float,
    backward: bool,
    notes: list[str],
) -> Culprit:
    """Return the operator of model B that makes its target differ from model A's.

    Args:
        record_b: Runs model B from the same state each time, with an optional hook.
        dtype: The precision that the recorded code works in.
        error: The target's error in the runs that were not recorded.
        backward: Whether the target is a gradient.
        notes: Gets the reason for any experiment that could not run.
    """
    b = record_b(None)
    if failures := a.graph.failures or b.graph.failures:
        return Culprit(failures[0])
    diff = GraphDiff(a.graph, b.graph, dtype)
    if a.target is None or b.target is None:
        in_a = a.target is None
        stopped = messages.describe_stops(diff.unmatched_stops(in_a), in_a) if backward else None
        return stopped or Culprit(ONE_SIDED)
    start = Mismatch(a.target, b.target)
    recorded_error = diff.error(start.a, start.b)
    if not recorded_error or recorded_error < min(error / NEGLIGIBLE, diff.limit(start.a, start.b)):
        return Culprit(NOT_REPRODUCED)
    roots = diff.roots(start)
    if len(diff.suspects(roots)) > 1 and (
        fix := _earliest_fix(diff, start, roots, record_b, notes)
    ):
        roots = diff.roots(fix)
    return _describe(diff, roots, record_b)


class GraphDiff:
    """Matches the values of two graphs by their contents."""

    def __init__(self, a: OpGraph, b: OpGraph, dtype: torch.dtype) -> None:
        self.a, self.b = a, b
        self.tolerance = Tolerance(dtype, 1 if is_fp8(dtype) else OWN_ULPS)  # FP8 only stores
        self.error = cache(partial(_error, dtype=dtype))
        self._by_shape: dict[tuple[bool, torch.Size], list[Value]] = defaultdict(list)
        for in_a, graph in ((True, a), (False, b)):
            for value in graph.values:
                self._by_shape[in_a, _shape(value)].append(value)

    def limit(self, a: Value, b: Value) -> float:
        """Return the relative error that rounding explains between two values."""
        return self.tolerance.limit(a.tensor.dtype, b.tensor.dtype)

    def match_limit(self, a: Value, b: Value, at: Mismatch) -> float:
        """Return the error up to which two values match: rounding, too small to explain `at`."""
        return min(self.limit(a, b), self.error(at.a, at.b) / EXPLAINS)

    def roots(self, start: Mismatch) -> list[Mismatch]:
        """Return the mismatches behind `start` that no difference in their inputs explains."""
        roots = self._walk(start, stop_if_shifted=False)
        if len({at.b for at in roots}) == 1 and self.unmatched(roots[0], in_a=False):
            return roots
        # An operator that is applied twice shifts one graph against the other. That test comes
        # second, since a round trip such as x * s / s also repeats an earlier value.
        return self._walk(start, stop_if_shifted=True)

    def unmatched(self, at: Mismatch, in_a: bool) -> list[Value]:
        """Return one side's value and its ancestors, back to those that the other graph has too."""
        pending, seen, found = [at.a if in_a else at.b], set(), []
        while pending:
            value = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            is_root = value in (at.a, at.b) and self._is_same_call(at)
            if is_root or not self._has_match(value, in_a, at):
                found.append(value)
                pending += value.inputs
        return sorted(found, key=lambda value: value.number)

    def only_in_a(self, roots: list[Mismatch]) -> list[Value]:
        """Return the unmatched values of A that lead to any of these mismatches."""
        return list(dict.fromkeys(x for at in roots for x in self.unmatched(at, in_a=True)))

    def suspects(self, roots: list[Mismatch]) -> list[Value]:
        """Return the values of B that may hold the bug, in order."""
        found = {value for at in roots for value in self.unmatched(at, in_a=False)}
        if len({at.b for at in roots}) > 1:  # the operands may only be arranged differently
            found |= {at.consumer for at in roots if at.consumer}
        return sorted(found, key=lambda value: value.number)

    def overwriter(self, at: Mismatch) -> Value | None:
        """Return the in-place operator of B that overwrote the value that A still has."""
        value = at.b
        while value.in_place and not self._is_same_call(at):
            value, writer = value.in_place
            if self._agree(at.a, value, at):
                return writer
        return None

    def unread(self, at: Mismatch, before: Value) -> list[Value]:
        """Return B's unmatched values that no operator reads, though NumPy may have."""
        read = {x for value in self.b.values for x in value.inputs}
        computed = (x for x in self.b.values[: before.number] if x.operation)
        unread = (x for x in computed if x not in read and not x.is_uninitialized)
        return [x for x in unread if not self._has_match(x, False, at)]

    def unmatched_stops(self, in_a: bool) -> list[StopGradient]:
        """Return the places where only this model stops a gradient."""
        graph, other = (self.a, self.b) if in_a else (self.b, self.a)
        stopped = [stop.value.tensor for stop in other.stops]
        return [
            stop
            for stop in graph.stops
            if not any(are_close(stop.value.tensor, x) for x in stopped)
        ]

    def _walk(self, start: Mismatch, stop_if_shifted: bool) -> list[Mismatch]:
        """Follow the inputs that differ, for as long as both graphs apply the same operator."""
        pending, seen, roots = [start], set(), []
        while pending:
            at = pending.pop()
            if (at.a, at.b) in seen:
                continue
            seen.add((at.a, at.b))
            causes = self._before_cast(at) or self._differing_inputs(at)
            if not causes or (stop_if_shifted and self._is_shifted(at)):
                roots.append(at)
            else:
                pending += causes
        return roots

    def _before_cast(self, at: Mismatch) -> list[Mismatch]:
        """Step over a cast that only one model makes, unless it adds most of the error."""
        a, b = at.a, at.b
        if a.is_cast and b.is_cast and a.tensor.dtype == b.tensor.dtype:
            return []
        uncast = [at._replace(b=b.inputs[0])] if b.is_cast else []
        uncast += [at._replace(a=a.inputs[0])] if a.is_cast else []
        return [x for x in uncast if EXPLAINS * self.error(x.a, x.b) >= self.error(a, b)][:1]

    def _differing_inputs(self, at: Mismatch) -> list[Mismatch]:
        """Return the inputs that explain a mismatch, if both graphs make the same call."""
        a, b = at.a, at.b
        if not (a.has_same_op(b) and a.inputs) or a.differing_constants(b):
            return []
        orders = [list(zip(a.inputs, b.inputs, strict=True))]
        if b.op_name in COMMUTATIVE and b.constants.get("alpha", 1) == 1:
            orders.append(list(zip(a.inputs, b.inputs[::-1], strict=True)))
        pairs = min(orders, key=lambda order: sum(min(self.error(*p), 1.0) for p in order))
        worst = max(pairs, key=lambda pair: self.error(*pair))
        error, input_error = self.error(a, b), self.error(*worst)
        negligible = min(input_error, 1.0) / NEGLIGIBLE
        consumer = at.consumer if b.is_view and at.consumer else b
        if wrong := [p for p in pairs if self.error(*p) > max(self.limit(*p), negligible)]:
            return [Mismatch(*pair, consumer, at.amplifier) for pair in wrong]
        # The inputs differ by rounding at most.
        grows = error > EXPLAINS * input_error
        if not input_error or b.is_opaque or (grows and EXPLAINS * _cast_error(a, b) >= error):
            return []
        amplifies = grows and error > self.limit(a, b)
        return [Mismatch(*worst, consumer, b if amplifies else at.amplifier)]

    def _is_shifted(self, at: Mismatch) -> bool:
        """Return whether one graph had the other's value earlier, so they align only by chance."""
        a, b = at.a, at.b
        earlier_in_a = (x for x in _ancestors(a) if self._matches(x, b, at))
        earlier_in_b = (x for x in _ancestors(b) if self._matches(a, x, at))
        # An operator that changes nothing also repeats an earlier value, and is no shift.
        if any(not any(self._agree(x, y, at) for y in b.inputs) for x in earlier_in_a):
            return True
        return any(not any(self._agree(y, x, at) for y in a.inputs) for x in earlier_in_b)

    def _is_same_call(self, at: Mismatch) -> bool:
        """Return whether both graphs apply one operator to matching inputs there."""
        pairs = zip(at.a.inputs, at.b.inputs, strict=False)
        return at.a.has_same_op(at.b) and all(self._agree(a, b, at) for a, b in pairs)

    def _has_match(self, value: Value, in_a: bool, at: Mismatch) -> bool:
        others = self._by_shape[not in_a, _shape(value)]
        if in_a:
            return any(self._matches(value, other, at) for other in others)
        return any(self._matches(other, value, at) for other in others)

    def _matches(self, a: Value, b: Value, at: Mismatch) -> bool:
        return _shape(a) == _shape(b) and _samples_agree(a, b) and self._agree(a, b, at)

    def _agree(self, a: Value, b: Value, at: Mismatch) -> bool:
        return self.error(a, b) <= self.match_limit(a, b, at)


def _earliest_fix(
    diff: GraphDiff,
    start: Mismatch,
    roots: list[Mismatch],
    record_b: Callable[[ValueHook | None], Recording],
    notes: list[str],
) -> Mismatch | None:
    """Return the first value of B that fixes the target when it is patched with one of A's."""
    limit = diff.match_limit(start.a, start.b, start)
    for a, b in islice(_patches(diff, roots), MAX_PATCHES):
        with noting_failure(notes, "rerun model B with an intermediate tensor of model A"):
            patched = record_b((b.number, partial(_patch, a.tensor))).target
            if patched and diff.error(start.a, patched) <= limit:
                return Mismatch(a, b)
    return None


def _patches(diff: GraphDiff, roots: list[Mismatch]) -> Iterator[tuple[Value, Value]]:
    """Yield B's suspects in order, each with the two values of A that are closest to it."""
    options = dict.fromkeys(x for value in diff.only_in_a(roots) for x in (*value.inputs, value))
    for b in diff.suspects(roots):
        is_only_root = len(roots) == 1 and b is roots[0].b  # patching that proves nothing
        if b.operation and not b.is_view and not is_only_root:
            same_shape = [a for a in options if a.tensor.shape == b.tensor.shape]
            same_shape.sort(key=lambda a: _error_between(b.tensor, a.tensor))
            yield from ((a, b) for a in same_shape[:2])


def _patch(replacement: Tensor, tensor: Tensor) -> None:
    overwrite(tensor, replacement.to(tensor))


def _describe(
    diff: GraphDiff, roots: list[Mismatch], record_b: Callable[[ValueHook | None], Recording]
) -> Culprit:
    at, suspects, only_in_a = roots[0], diff.suspects(roots), diff.only_in_a(roots)
    one_root = len({root.b for root in roots}) == 1
    if one_root and (writer := diff.overwriter(at)):
        return messages.describe_overwrite(writer, at.consumer)
    for value in [value for value in suspects if value.overwrites is not None][:MAX_WATCHPOINTS]:
        locate_write(value, record_b)
    if len(suspects) == 1 and _has_unknown_inputs(suspects[0]):
        suspects = diff.unread(at, before=suspects[0]) + suspects
    stops_in_b = []
    if at.a.site.grad_fn or at.b.site.grad_fn:
        stops_in_b = diff.unmatched_stops(in_a=False)
        if bool(suspects) != bool(only_in_a):  # one gradient has a term that the other lacks
            in_a = bool(suspects)
            if stopped := messages.describe_stops(diff.unmatched_stops(in_a), in_a):
                return stopped
    may_be_stopped = stops_in_b and not any(value.site.is_custom for value in suspects)
    if len(suspects) > 1 or may_be_stopped or not one_root:
        return messages.describe_candidates(suspects, stops_in_b)
    return messages.describe_mismatch(at, at.b in suspects, only_in_a)


def _has_unknown_inputs(value: Value) -> bool:
    return value.overwrites is not None or value.operation == "aten.lift_fresh"


def _shape(value: Value) -> torch.Size:
    return value.tensor.squeeze().shape


def _error(a: Value, b: Value, dtype: torch.dtype) -> float:
    """Return the relative error between two values, whose shapes may differ by axes of one."""
    actual = b.tensor.reshape(a.tensor.shape) if _shape(a) == _shape(b) else b.tensor
    return _error_between(actual, a.tensor, dtype)


def _error_between(b: Tensor, a: Tensor, dtype: torch.dtype | None = None) -> float:
    """Return the relative error of `b`. Other shapes are infinitely far."""
    if a.shape != b.shape or a.is_complex() != b.is_complex():
        return math.inf
    return distance_between(b, a, dtype).worst()


def _cast_error(a: Value, b: Value) -> float:
    """Return the larger error of casting either value to the other's dtype."""
    tensors = a.tensor, b.tensor
    return max(_error_between(x.to(other.dtype), x) for x, other in (tensors, tensors[::-1]))


def _ancestors(value: Value) -> list[Value]:
    """Return the values that one was computed from, up to `MAX_LAG` operators back."""
    found: dict[Value, None] = {}
    frontier = [value]
    for _ in range(MAX_LAG):
        frontier = [x for later in frontier for x in later.inputs if x not in found]
        found |= dict.fromkeys(frontier)
    return list(found)


def _samples_agree(a: Value, b: Value) -> bool:
    """Return whether a few elements roughly agree, which spares most pairs the full comparison."""
    if a.tensor.is_complex() or b.tensor.is_complex():
        return True
    expected, actual = _sample(a.tensor), _sample(b.tensor)
    return not bool((expected - actual).norm() > expected.norm() / 2 + 1e-4)


def _sample(tensor: Tensor) -> Tensor:
    row = tensor.squeeze()
    while row.ndim > 1:
        row = row[-1]
    return row.reshape(-1)[:SAMPLE_SIZE].cpu().double().clamp(-1e4, 1e4)
