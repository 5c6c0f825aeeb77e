"""Compare two traces, and say what was covered and what else differs between their runs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from helpers.numerics.divergence import circumstances
from helpers.numerics.divergence.coverage import TraceCoverage, coverage_of, require_what_matters
from helpers.numerics.divergence.first_fault import placed
from helpers.numerics.divergence.likeness import alike
from helpers.numerics.divergence.outcome import SEALED, Divergence
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.divergence.saved_search import SavedSearch
from helpers.numerics.divergence.trace_file import Saved
from helpers.numerics.divergence.tracing import MODEL, Call, Place
from helpers.runtime.errors import InputError
from helpers.runtime.text import counted, some_of

NO_OPERATIONS = "a saved trace holds no operations; compare two live models"
OTHER_SUMS = "the default loss took other outputs in each trace; give both one loss="


def compare_traces(
    a: Saved,
    b: Saved,
    exact: bool = False,
    dtype: torch.dtype | None = None,
    names: Mapping[str, str] | None = None,
    tolerance: float | None = None,
) -> tuple[Divergence | None, TraceCoverage]:
    """The first divergence, if any, and the coverage. Agreement in nothing that matters raises."""
    inputs = circumstances.changed_inputs(a.circumstances, b.circumstances)
    searches: list[SavedSearch] = []

    def search(guessed: Call | None) -> Divergence | None:
        searches.append(SavedSearch(pairing, dtype, exact, tolerance, guessed))
        return searches[-1].result()

    found = None
    for ours, theirs in dict.fromkeys((a.runs[n], b.runs[n]) for n in (0, -1)):
        pairing = Pairing(ours, theirs, names or {}, same_inputs=not inputs)
        if not inputs:
            _pair_caches(pairing)
        if not (same_loss := _same_loss(a, b, pairing)):
            pairing.places = {p: q for p, q in pairing.places.items() if not p[0].backward}
        sealed = found and replace(found, notes=(*found.notes, SEALED))
        found = placed(pairing, search) or sealed
    last = searches[-1]
    for place in last.reshaped + last.moved:
        del pairing.places[place]
    plain = coverage_of(pairing)
    coverage = TraceCoverage(
        **vars(replace(plain, skipped=(*plain.skipped, *_doubts(last)))),
        environment=circumstances.changed_facts(a.circumstances, b.circumstances),
        weights=tuple(
            circumstances.changed_weights(a.circumstances, b.circumstances, pairing.rename)
        ),
        inputs=tuple(inputs),
        largest=0.0 if found else last.largest,
    )
    if found:
        notes = (*found.notes, *_explanations(found, coverage))
        return replace(found, coverage=coverage, notes=notes, explanation=NO_OPERATIONS), coverage
    if not same_loss:
        raise InputError(f"the forward passes agree, but {OTHER_SUMS}\n{coverage}")
    if any(call == MODEL and path not in pairing.a.kept_inside for call, path in last.blind):
        why = "the results are so far apart that rounding could hide any fault; trace in float32"
        raise InputError(f"no module is wrong beyond rounding, but {why}\n{coverage}")
    if any(call.backward for call, _ in last.loose):
        why = "a near-tie changed the gradients, so they were not compared; trace both in float32"
        raise InputError(f"no module is wrong beyond rounding, but {why}\n{coverage}")
    try:
        require_what_matters(pairing, coverage, exact)
    except ValueError as error:
        raise InputError(str(error)) from None
    return None, coverage


def _pair_caches(pairing: Pairing) -> None:
    """Releases keep a cache in other layouts. The parts that hold the same values are paired."""
    ours, theirs = (
        {path: x for path, x in run.made[MODEL].items() if (MODEL, path) not in paired}
        for run, paired in ((pairing.a, pairing.places), (pairing.b, set(pairing.places.values())))
    )
    for path, other in alike(ours, theirs).items():
        pairing.places[MODEL, path] = MODEL, other


def _same_loss(a: Saved, b: Saved, pairing: Pairing) -> bool:
    """False if both have gradients, and it is known that they are those of different numbers."""
    if not (pairing.a.has_gradients and pairing.b.has_gradients):
        return True
    if a.summed is None or b.summed is None:
        return a.summed == b.summed
    return [pairing.places.get((MODEL, path)) for path in a.summed] == [
        (MODEL, p) for p in b.summed
    ]


def _doubts(search: SavedSearch) -> Iterable[str]:
    a, b, tipping = search.a, search.b, search.tipping
    if a.has_gradients != b.has_gradients:
        yield f"the backward pass, which only trace {'A' if a.has_gradients else 'B'} has"
    if search.reshaped:
        yield f"{_listed(search.reshaped)}, whose shapes differ"
    if search.moved:
        yield f"{_listed(search.moved)}, where a step has moved between a module and its caller"
    if tipping.at and search.loose:
        where = tipping.at.module or "the model itself"
        ties = f"{counted(tipping.ties, 'near-tie')} fell the other way at {where}"
        if forward := sum(not call.backward for call, _ in search.loose):
            yield f"errors in a few rows of {counted(forward, 'output')}, since {ties}"
        if backward := len(search.loose) - forward:
            yield f"{counted(backward, 'gradient')}, since {ties}"
    if search.blind:
        yield f"{_listed(search.blind)}, where rounding could hide any fault"


def _explanations(found: Divergence, coverage: TraceCoverage) -> Iterable[str]:
    if coverage.inputs:
        yield "the two runs had different inputs, so this may be no fault of the model"
    owners = {name: name.rpartition(".")[0] for name in coverage.weights}
    if own := [name for name, owner in owners.items() if owner in (found.module, found.maker)]:
        yield f"its own weights differ: {some_of(own)}"
    results = [layer for layer in found.layers if layer[:3] == MODEL]
    if results and results[0].role == "agrees" and found.module and not found.backward:
        yield "the models' results agree all the same, within what rounding could explain there"


def _listed(places: Iterable[Place]) -> str:
    return some_of(dict.fromkeys(f"{call.module or 'result'}{path}" for call, path in places))
