"""What a comparison of two models covered, and what it had to leave out."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from textwrap import shorten
from typing import Any

from helpers.numerics.divergence.matching import unmatched_in_any_layout
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.report import Printable
from helpers.numerics.tensors import first_bad_row, is_inexact, is_mostly_nonfinite, nans_in
from helpers.numerics.trace.data import MODEL, Slot, Trace
from helpers.numerics.trace.store import StoredTensor
from helpers.runtime.errors import InputError
from helpers.runtime.text import counted, some_of


class PartlyCompared(UserWarning):
    """Two models agree in all that was compared, and something was not."""


@dataclass(frozen=True, repr=False)
class Coverage(Printable):
    """What `first_divergence` compared.

    Attributes:
        modules: How many of model A's modules were compared, the model itself included.
        called: How many of A's modules ran.
        by_value: How many of the compared ones were paired by their values, and not by name.
        tensors: How many outputs were compared.
        gradients: How many gradients were.
        skipped: What was not compared, in words.
    """

    modules: int
    called: int
    by_value: int
    tensors: int
    gradients: int
    skipped: tuple[str, ...]

    def __str__(self) -> str:
        text = f"covered: {self.modules} of {counted(self.called, 'module')}"
        text += f" ({self.by_value} paired by value)" if self.by_value else ""
        text += f", {counted(self.tensors, 'output')}"
        text += f", {counted(self.gradients, 'gradient')}" if self.gradients else ""
        return "\n".join([text, *(f"not compared: {what}" for what in self.skipped)])


@dataclass(frozen=True, repr=False)
class TraceCoverage(Coverage):
    """What was compared in two traces, and what else differs between them.

    Attributes:
        environment: Each fact that differs, with its value in A and in B.
        weights: The parameters and buffers that differ.
        inputs: The inputs that differ.
        largest: The largest relative error of a whole tensor that passed.
    """

    environment: dict[str, tuple[Any, Any]]
    weights: tuple[str, ...]
    inputs: tuple[str, ...]
    largest: float

    def __str__(self) -> str:
        lines = [super().__str__()]
        if self.largest:
            lines.append(f"largest error that passed: {self.largest:.2g}")
        if self.inputs:
            lines.append(f"the inputs differ: {some_of(self.inputs)}")
        if self.weights:
            lines.append(f"the weights differ: {some_of(self.weights)}")
        for key, values in self.environment.items():
            ours, theirs = ("none" if x is None else shorten(str(x), 80) for x in values)
            lines.append(f"environment: {key} is {ours} in A, {theirs} in B")
        return "\n".join(lines if self.environment else [*lines, "environment: the same"])


def warn_if_partial(coverage: Coverage) -> None:
    """Give a `PartlyCompared` warning if anything was left out, or two traces began unlike."""
    unlike = isinstance(coverage, TraceCoverage) and (coverage.inputs or coverage.weights)
    if coverage.skipped or unlike:
        warnings.warn(f"no divergence in what was compared\n{coverage}", PartlyCompared, 3)


def coverage_of(pairing: Pairing, inconclusive: Iterable[str]) -> Coverage:
    """Return what a pairing covers. `inconclusive` lists what the search could not judge."""
    a, compared, skipped = pairing.a, _compared(pairing), []
    for side, trace, paired in _sides(pairing):
        seen = {slot.call for slot in paired}
        calls = [call for call in trace.forward_calls() if call not in seen]
        outputs = [s for s in trace.slots() if s.call in seen and not s.call.backward]
        weights = {slot: name for name, (_, slot) in trace.parameters.items()}
        left_out = {
            "modules": dict.fromkeys(call.module or "the model itself" for call in calls),
            "outputs": [_name(slot) for slot in outputs if slot not in paired],
            "gradients": [
                n for slot, n in weights.items() if slot not in paired and slot not in trace.absent
            ],
        }
        skipped += [f"model {side}'s {k} {some_of(v)}" for k, v in left_out.items() if v]
    if nans := sum(nans_in(a[slot].load()) for slot in compared if slot.call == MODEL):
        skipped.append(f"{counted(nans, 'value')} of the result, where model A has NaN")
    gradients = sum(slot.call.backward for slot in compared)
    return Coverage(
        modules=len({slot.call.module for slot in compared if not slot.call.backward}),
        called=len({call.module for call in a.forward_calls()}),
        by_value=len({call.module for call in pairing.by_value}),
        tensors=len(compared) - gradients,
        gradients=gradients,
        skipped=(*skipped, *inconclusive),
    )


def names_of(slots: Iterable[Slot]) -> str:
    """Return the first few of some outputs and gradients, as a report names them."""
    return some_of(dict.fromkeys(map(_name, slots)))


def require_results_compared(pairing: Pairing, coverage: Coverage, exact: bool) -> None:
    """Raise InputError unless the agreement includes the result, and gradients if asked for."""
    a, b = pairing.a, pairing.b
    results = [a[slot] for slot in _compared(pairing) if slot.call == MODEL]
    ours, theirs = (_unpaired_results(trace, paired) for _, trace, paired in _sides(pairing))
    floats_left = any(is_inexact(x.dtype) for x in (*ours.values(), *theirs.values()))
    why = None
    if (ours and theirs) or (floats_left and not any(is_inexact(x.dtype) for x in results)):
        why = f"model A's {_shapes(a, ours)} cannot be paired with model B's {_shapes(b, theirs)}"
    elif not results and (a.outputs[MODEL] or b.outputs[MODEL]):
        why = "the results hold no values in common"
    elif not coverage.tensors:
        why = "the models have no module in common that returns a tensor"
    elif a.has_gradients and b.has_gradients and not coverage.gradients:
        why = "the loss must be one number that depends on a parameter or an input"
    why = why or _shared_nonfinite(pairing, exact) or _unlike_leftovers(pairing)
    if why:
        raise InputError(f"nothing that was compared differs, but {why}\n{coverage}")


def _shared_nonfinite(pairing: Pairing, exact: bool) -> str | None:
    """Describe the first result or gradient that agrees mostly by being NaN or infinite in both.

    `exact` asks only whether the values are the same, which two infinities are.
    """
    for slot in _compared(pairing):
        if not (slot.call == MODEL or slot.call.backward):
            continue
        values = pairing.a[slot].load()
        if not is_mostly_nonfinite(values):
            continue
        nans = nans_in(values)
        if slot.call == MODEL and nans == values.numel():
            return "both results hold a tensor that is all NaN; first_nonfinite names its source"
        if nans or not exact:
            what = f"{_name(slot)} is mostly NaN or infinity in both"
            return f"{what}; first_nonfinite names its source"
    return None


def _unlike_leftovers(pairing: Pairing) -> str | None:
    """Describe the unpaired parts of the results, such as caches, if they may hide a bug.

    A part that only one model returns need only be finite.
    """
    leftovers = []
    for side, trace, paired in _sides(pairing):
        parts = {
            path: stored
            for path, stored in trace.outputs[MODEL].items()
            if Slot(MODEL, path) not in paired and is_inexact(stored.dtype) and stored.numel()
        }
        for path, stored in parts.items():
            if first_bad_row(stored.load().reshape(1, -1)) is not None:
                return f"model {side}'s result{path} has no counterpart, and holds NaN or infinity"
        leftovers.append(parts)
    if not pairing.same_inputs:  # then the caches rightly differ
        return None
    ours, theirs = unmatched_in_any_layout(*leftovers)
    if not (ours and theirs):
        return None
    return (
        f"model A's {_shapes(pairing.a, ours)} and model B's {_shapes(pairing.b, theirs)} hold "
        "different values in every layout that was tried; to leave a cache out, return none"
    )


def _compared(pairing: Pairing) -> list[Slot]:
    a, b = pairing.a, pairing.b
    return [
        slot
        for slot, twin in pairing.slots.items()
        if a[slot].numel() and not (slot in a.absent and twin in b.absent)
    ]


def _sides(pairing: Pairing) -> list[tuple[str, Trace, set[Slot]]]:
    return [("A", pairing.a, set(pairing.slots)), ("B", pairing.b, set(pairing.slots.values()))]


def _unpaired_results(trace: Trace, paired: set[Slot]) -> dict[str, StoredTensor]:
    paths = sorted(trace.outputs[MODEL].keys() - trace.in_objects)
    return {path: trace.outputs[MODEL][path] for path in paths if Slot(MODEL, path) not in paired}


def _name(slot: Slot) -> str:
    if slot.call.backward:
        return f"the gradient of {slot.path} in {slot.call.module or 'the model itself'}"
    return f"{slot.call.module or 'result'}{slot.path}"


def _shapes(trace: Trace, paths: Iterable[str]) -> str:
    shapes = [f"result{path} of shape {list(trace.outputs[MODEL][path].shape)}" for path in paths]
    return some_of(shapes) or "result"
