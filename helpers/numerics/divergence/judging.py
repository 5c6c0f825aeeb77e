"""Judge model B's tensors against model A's, by the one tolerance and some source of noise."""

import math
from collections.abc import Callable, Iterable
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from helpers.numerics.comparison import compare
from helpers.numerics.distances import Distance, as_rows, distance
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.tensors import bitwise_equal, coarsest, is_fp8, is_inexact
from helpers.numerics.tolerance import Noise, Tolerance, Verdict
from helpers.numerics.trace.data import MODEL, Call, Slot, Trace
from helpers.numerics.trace.store import StoredTensor

OWN_ULPS = 3  # what one module's own rounding adds
EQUAL = Distance(0.0, Noise().rows, Noise().rows)

# Returns ever better estimates of the noise in a tensor, if it is computed in a dtype. A tensor
# that passes by one needs no more, and each may cost a run of the model.
NoiseSource = Callable[[Slot, torch.dtype], Iterable[Noise]]


class Criteria(NamedTuple):
    """What the user counts as a difference.

    Attributes:
        exact: Any, even one that rounding explains.
        dtype: The precision computed in, if that is coarser than the tensors show.
        tolerance: A relative error to allow in every tensor, in place of the formula.
    """

    exact: bool = False
    dtype: torch.dtype | None = None
    tolerance: float | None = None

    @property
    def by_rounding(self) -> bool:
        return not self.exact and self.tolerance is None


class Judge:
    """Compares one run of model B with model A. Tensors are named by A's slots.

    Attributes:
        dtypes: The working dtype of each call of A.
    """

    def __init__(self, pairing: Pairing, criteria: Criteria) -> None:
        self.pairing, self.criteria, self.b = pairing, criteria, pairing.b
        self.dtypes = working_dtypes(pairing, criteria.dtype)
        self.noise: NoiseSource = lambda slot, dtype: ()
        self._distances: dict[tuple[StoredTensor, StoredTensor, torch.dtype], Distance | None] = {}
        self._precisions: dict[Call, torch.dtype] = {}

    def using(self, noise: NoiseSource, b: Trace | None = None) -> "Judge":
        """Return a judge with this source of noise, and perhaps of another run of model B."""
        other = copy(self)
        other.noise, other.b, other._precisions = noise, b or self.b, {}
        return other

    def distance(self, slot: Slot) -> Distance | None:
        """Return how far B's tensor is from A's. None if B lacks it, or the shapes differ."""
        a, b = self.pairing.a[slot], self.pairing.counterpart(slot, self.b)
        if b is None or a.shape != b.shape or a.dtype.is_complex != b.dtype.is_complex:
            return None
        if a.is_copy_of(b):
            return EQUAL
        key = a, b, self.dtypes[slot.call]  # an output and the next input are often one tensor
        if key not in self._distances:
            self._distances[key] = distance_between(b.load(), a.load(), key[2])
        return self._distances[key]

    def error(self, slot: Slot) -> float:
        """Return the distance as one relative error."""
        found = self.distance(slot)
        return math.inf if found is None else found.worst()

    def screen(self, slot: Slot, found: Distance | None = None) -> Verdict:
        """Judge a tensor, or another distance in its place, with no allowance for noise."""
        if (found := found or self.distance(slot)) is None:
            return Verdict("wrong", math.inf)
        if found is EQUAL and not self.criteria.exact:
            return Verdict("equal")
        a, b = self._tensors(slot)
        if self.criteria.exact:
            same = found is EQUAL or (not found.worst() and compare(b.load(), a.load()).equal)
            return Verdict("equal" if same else "wrong", found.worst())
        if self.criteria.tolerance is not None and self._holds_floats(slot):
            return Tolerance.chosen(self.criteria.tolerance).judge_distance(found)
        return self.within(slot, self.dtypes[slot.call], Noise(), found)

    def verdict(self, slot: Slot, found: Distance | None = None) -> Verdict:
        """Judge a tensor, or another distance in its place. Noise is asked for only if needed."""
        found = found or self.distance(slot)
        verdict = self.screen(slot, found)
        if not (verdict.wrong and self.criteria.by_rounding):
            return verdict
        if found is None or found.worst() == math.inf or not self._holds_floats(slot):
            return verdict
        owner = self.pairing.paired_caller(slot.call) if slot.is_input else None
        dtype = self.precision(owner or slot.call)
        verdict = self.within(slot, dtype, Noise(), found)
        if verdict.wrong:
            for noise in self.noise(slot, dtype):
                verdict = self.within(slot, dtype, noise, found)
                if not verdict.wrong:
                    break
        return verdict

    def within(self, slot: Slot, dtype: torch.dtype, noise: Noise, found: Distance) -> Verdict:
        """Judge a distance by the tolerance of a tensor that is computed in `dtype`."""
        stored = [one.dtype for one in self._tensors(slot)]
        if is_fp8(dtype) and self._holds_floats(slot):  # it was stored in FP8 on the way
            dtype, stored = torch.bfloat16, [*stored, dtype]
        return Tolerance(dtype, OWN_ULPS, noise).judge_distance(found, *stored)

    def precision(self, call: Call) -> torch.dtype:
        """Return a call's working dtype, or its caller's if that has already rounded its inputs."""
        if call not in self._precisions:
            dtype, caller = self.dtypes[call], self.pairing.paired_caller(call)
            if caller and not self.dtypes[caller] == self.dtypes[MODEL] == dtype:
                inputs = {*self.inputs(call), *self.inputs(call.in_forward())}
                if any(self._holds_floats(slot) and self.screen(slot).wrong for slot in inputs):
                    dtype = coarsest([dtype, self.precision(caller)])
            self._precisions[call] = dtype
        return self._precisions[call]

    def inputs(self, call: Call) -> list[Slot]:
        """Return the inputs of a call that are comparable in this run."""
        a, found = self.pairing.a, []
        for ours, theirs in self.pairing.inputs(call).items():
            if (b := self.b.get(theirs)) and b.shape == a[ours].shape:
                found.append(ours)
        return found

    def has_wrong_input(self, call: Call) -> bool:
        return any(self.verdict(slot).wrong for slot in self.inputs(call))

    def _tensors(self, slot: Slot) -> tuple[StoredTensor, StoredTensor]:
        a = self.pairing.a[slot]
        return a, self.pairing.counterpart(slot, self.b) or a

    def _holds_floats(self, slot: Slot) -> bool:
        return any(is_inexact(one.dtype) for one in self._tensors(slot))


def distance_between(b: Tensor, a: Tensor, dtype: torch.dtype | None = None) -> Distance:
    """Return the distance of two tensors of one shape, on a GPU if either is there.

    A row is the last axis.
    """
    if b.is_cpu:
        b = b.to(a.device)
    if bitwise_equal(b, a):
        return EQUAL
    return distance(as_rows(b), as_rows(a), dtype)


def working_dtypes(pairing: Pairing, stated: torch.dtype | None) -> dict[Call, torch.dtype]:
    """Return, for each call of model A, the coarsest dtype that it or its counterpart handles.

    FP8 only stores values. It counts where one model hands a call FP8 and the other does not.
    """
    traces = pairing.a, pairing.b
    (ours, theirs), (our_fp8, their_fp8) = map(Trace.working_dtypes, traces), map(_fp8, traces)
    found = {}
    for call in pairing.a.forward_calls():
        dtypes = ours[call]
        if twin := pairing.calls.get(call):
            dtypes = dtypes | theirs[twin] | (our_fp8[call] ^ their_fp8[twin])
        found[call] = found[call.in_backward()] = coarsest([stated, *dtypes])
    return found


def _fp8(trace: Trace) -> dict[Call, set[torch.dtype]]:
    """Return the FP8 dtypes that reach each call's own code."""
    found: dict[Call, set[torch.dtype]] = {call: set() for call in trace.dtypes}
    for call in trace.forward_calls():
        found[call] |= {x.dtype for x in trace.inputs[call].values() if is_fp8(x.dtype)}
        if caller := trace.caller[call]:
            found[caller] |= {x.dtype for x in trace.outputs[call].values() if is_fp8(x.dtype)}
    return found
