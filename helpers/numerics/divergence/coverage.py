"""What a comparison of two models covered, and what it had to leave out."""

import warnings
from dataclasses import dataclass
from textwrap import shorten
from typing import Any

from helpers.numerics.divergence.pairing import Pairing, forward_calls
from helpers.numerics.divergence.rearranged import unmatched
from helpers.numerics.divergence.tracing import MODEL, Place, Trace
from helpers.numerics.report import Printable
from helpers.numerics.tensors import first_bad_row, is_inexact, is_mostly_nonfinite, nans_in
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
        lines += [f"largest error that passed: {self.largest:.2g}"] * (self.largest > 0)
        lines += [f"the inputs differ: {some_of(self.inputs)}"] * bool(self.inputs)
        lines += [f"the weights differ: {some_of(self.weights)}"] * bool(self.weights)
        for key, values in self.environment.items():
            ours, theirs = ("none" if x is None else shorten(str(x), 80) for x in values)
            lines.append(f"environment: {key} is {ours} in A, {theirs} in B")
        return "\n".join(lines if self.environment else [*lines, "environment: the same"])


def warn_if_partial(coverage: Coverage) -> None:
    unlike = isinstance(coverage, TraceCoverage) and (coverage.inputs or coverage.weights)
    if coverage.skipped or unlike:
        warnings.warn(f"no divergence in what was compared\n{coverage}", PartlyCompared, 3)


def coverage_of(pairing: Pairing) -> Coverage:
    a, compared, skipped = pairing.a, _compared(pairing), []
    for side, trace, places in zip("AB", (a, pairing.b), _sides(pairing), strict=True):
        seen = {call for call, _ in places}
        calls = [call for call in forward_calls(trace) if call not in seen]
        outputs = [(c, p) for c in forward_calls(trace) if c in seen for p in trace.made[c]]
        weights = {place: name for name, (_, place) in trace.parameters.items()}
        left_out = {
            "modules": dict.fromkeys(call.module or "the model itself" for call in calls),
            "outputs": [f"{c.module or 'result'}{p}" for c, p in outputs if (c, p) not in places],
            "gradients": [
                n for at, n in weights.items() if at not in places and at not in trace.absent
            ],
        }
        skipped += [f"model {side}'s {k} {some_of(v)}" for k, v in left_out.items() if v]
    if nans := sum(nans_in(a.made[MODEL][path]) for call, path in compared if call == MODEL):
        skipped.append(f"{counted(nans, 'value')} of the result, where model A has NaN")
    modules = {call.module for call, _ in compared if not call.backward}
    gradients = sum(call.backward for call, _ in compared)
    return Coverage(
        len(modules),
        len({call.module for call in forward_calls(a)}),
        len({call.module for call in pairing.by_value}),
        len(compared) - gradients,
        gradients,
        tuple(skipped),
    )


def require_what_matters(pairing: Pairing, coverage: Coverage, exact: bool) -> None:
    """Agreement is worth nothing unless it includes the result, and gradients if asked for."""
    a, b = pairing.a, pairing.b
    results = [a.made[MODEL][path] for call, path in _compared(pairing) if call == MODEL]
    ours, theirs = (_unpaired_results(t, p) for t, p in zip((a, b), _sides(pairing), strict=True))
    floats_left = any(is_inexact(a.made[MODEL][p].dtype) for p in ours) or any(
        is_inexact(b.made[MODEL][p].dtype) for p in theirs
    )
    why = None
    if (ours and theirs) or (floats_left and not any(is_inexact(x.dtype) for x in results)):
        why = f"model A's {_listed(a, ours)} cannot be paired with model B's {_listed(b, theirs)}"
    elif not results and (a.made[MODEL] or b.made[MODEL]):
        why = "the results hold no values in common"
    elif not coverage.tensors:
        why = "the models have no module in common that returns a tensor"
    elif any(nans_in(values) == values.numel() for values in results):
        why = "both results hold a tensor that is all NaN; first_nonfinite names its source"
    elif a.has_gradients and b.has_gradients and not coverage.gradients:
        why = "the loss must be one number that depends on a parameter or an input"
    why = why or _shared_nonfinite(pairing, exact) or _unlike_leftovers(pairing)
    if why:
        raise ValueError(f"nothing that was compared differs, but {why}\n{coverage}")


def _shared_nonfinite(pairing: Pairing, exact: bool) -> str | None:
    """Describe the first result or gradient that agrees mostly by being NaN or infinite in both.

    `exact` asks only whether the values are the same, which two infinities are.
    """
    for call, path in _compared(pairing):
        values = pairing.a.made[call][path]
        if not (call == MODEL or call.backward) or (exact and not nans_in(values)):
            continue
        if is_mostly_nonfinite(values):
            what = f"result{path}"
            if call.backward:
                what = f"the gradient of {path} in {call.module or 'the model itself'}"
            return f"{what} is mostly NaN or infinity in both; first_nonfinite names its source"
    return None


def _unlike_leftovers(pairing: Pairing) -> str | None:
    """Describe the unpaired parts of the results, such as caches, if they may hide a bug.

    A part that only one model returns need only be finite.
    """
    traces, leftovers = (pairing.a, pairing.b), []
    for side, trace, paired in zip("AB", traces, _sides(pairing), strict=True):
        parts = {
            path: values
            for path, values in trace.made[MODEL].items()
            if (MODEL, path) not in paired and is_inexact(values.dtype) and values.numel()
        }
        for path, values in parts.items():
            if first_bad_row(values.reshape(1, -1)) is not None:
                return f"model {side}'s result{path} has no counterpart, and holds NaN or infinity"
        leftovers.append(parts)
    if not pairing.same_inputs:  # then the caches rightly differ
        return None
    ours, theirs = unmatched(*leftovers)
    if not (ours and theirs):
        return None
    return (
        f"model A's {_listed(pairing.a, ours)} and model B's {_listed(pairing.b, theirs)} hold "
        "different values in every layout that was tried; to leave a cache out, return none"
    )


def _compared(pairing: Pairing) -> list[Place]:
    a, b = pairing.a, pairing.b
    return [
        place
        for place, twin in pairing.places.items()
        if a.made[place[0]][place[1]].numel() and not (place in a.absent and twin in b.absent)
    ]


def _sides(pairing: Pairing) -> tuple[set[Place], set[Place]]:
    return set(pairing.places), set(pairing.places.values())


def _unpaired_results(trace: Trace, paired: set[Place]) -> list[str]:
    paths = trace.made[MODEL].keys() - trace.kept_inside
    return sorted(path for path in paths if (MODEL, path) not in paired)


def _listed(trace: Trace, paths: list[str]) -> str:
    shapes = [f"result{path} of shape {list(trace.made[MODEL][path].shape)}" for path in paths]
    return some_of(shapes) or "result"
