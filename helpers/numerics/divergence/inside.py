"""Go on from the module that makes a difference, to the compiler's stage or the operation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from helpers.numerics.divergence import accusations, blame, recompiling
from helpers.numerics.divergence.attribution import error_between
from helpers.numerics.divergence.call_watching import Target, WatchedCall
from helpers.numerics.divergence.culprit import Culprit
from helpers.numerics.divergence.operation_search import ONE_SIDED, OperationSearch
from helpers.numerics.divergence.outcome import SEALED, Divergence
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.divergence.precisions import precisions
from helpers.numerics.divergence.stages import Stages
from helpers.numerics.divergence.tracing import Call, Trace
from helpers.numerics.divergence.unseen_code import find_writer
from helpers.numerics.nonfinite import nonfinite_kind

Search = Callable[[], Divergence | None]


def with_culprit(
    found: Divergence, pairing: Pairing, stated: torch.dtype | None, again: Search
) -> Divergence:
    """Add what further experiments show. `again` repeats the search that gave `found`."""
    try:
        staged = _stage(found, pairing, again)
    except Exception as error:  # the verdict stands, whatever becomes of these experiments
        staged = Culprit(f"compiling it again failed with {_brief(error)}", stage="unknown")
    if staged and staged.stage != "none":
        return replace(found, **staged._asdict())
    try:
        culprit = _operation(found, pairing, stated)
    except Exception as error:
        culprit = Culprit(f"watching its operators failed with {_brief(error)}")
    return replace(found, **culprit._replace(stage=staged.stage if staged else None)._asdict())


def _stage(found: Divergence, pairing: Pairing, again: Search) -> Culprit | None:
    """None if neither model runs compiled code."""

    def shows() -> bool:
        other, call = again(), (found.module, found.call, found.backward)
        return bool(other and any(x[:3] == call and x.role != "agrees" for x in other.layers))

    if not recompiling.anything_compiled():
        return None
    with recompiling.uncompiled() as backends:
        for trace in (pairing.a, pairing.b):
            Trace(trace.run._replace(opened=False))
        if not backends:
            return None
        if shows():
            return Culprit("", stage="none")
    if not shows():
        return Culprit("it did not happen again, so no trial can place it", stage="unknown")
    return Stages(shows, backends).culprit()


def _operation(found: Divergence, pairing: Pairing, stated: torch.dtype | None) -> Culprit:
    if SEALED in found.notes:
        return Culprit("it lies in fused code, which runs other operators when it is watched")
    if not pairing.same_inputs and (found.maker is None or pairing.a.run.select):
        return Culprit("the models' inputs differ, so the values inside cannot be paired")
    call = Call(found.module, found.call, found.backward)
    chain = [call]
    while found.maker not in (None, chain[-1].module):
        if (caller := pairing.paired_caller(chain[-1])) is None:
            break
        chain.append(caller)
    if found.maker not in (None, chain[-1].module):  # it made a NaN, or overwrote a saved tensor
        return _elsewhere(found.maker or "", pairing)
    if len(chain) > 1:
        return _search(pairing, chain[-1], stated, _worst_input(pairing, chain[-2]))
    wrong = _made(pairing, call, found.output)
    culprit, around = _search(pairing, call, stated, wrong), pairing.paired_caller(call)
    while around and culprit.explanation == ONE_SIDED:  # a caller may have stopped the gradient
        culprit, around = _search(pairing, around, stated, wrong), pairing.paired_caller(around)
    return culprit


def _elsewhere(maker: str, pairing: Pairing) -> Culprit:
    """The maker is neither the module that differs nor one around it."""
    others = set(pairing.calls.values())
    twins = [twin for call, twin in pairing.calls.items() if call.module == maker]
    for (call, path), known in pairing.b.overwrote.items():
        if call in twins and not known:
            watch = partial(WatchedCall, pairing.b.run, call, others, Target(call, path, "left"))
            if left := watch(None).result:
                find_writer(left, partial(watch, None))
                return accusations.of_overwriting(left.in_place[1] if left.in_place else left)
    if origin := blame.nan_origin(pairing.b):
        flow = WatchedCall(pairing.b.run, twins[0], others, Target(twins[0], "", "none")).flow
        made = (v for v in flow.values if nonfinite_kind(v.values) == origin.kind)
        line = next((v.site.line for v in made if v.operation == origin.operation), None)
        return Culprit(f"it makes the first {origin.kind}", origin.operation, line)
    return Culprit(f"the outputs of {maker or 'the model'} that were compared agree")


def _made(pairing: Pairing, call: Call, path: str) -> tuple[Target, Target, float] | None:
    if (call, path) in pairing.turned:
        return None
    theirs = pairing.from_b(pairing.b, (call, path))
    assert theirs is not None
    error = error_between(theirs, pairing.a.made[call][path])
    return Target(call, path, "made"), Target(*pairing.places[call, path], "made"), error


def _worst_input(pairing: Pairing, call: Call) -> tuple[Target, Target, float] | None:
    twin = pairing.calls[call.going(False)].going(call.backward)
    ours, theirs = pairing.a.given[call], pairing.b.given[twin]
    options = [
        (Target(call, p, "given"), Target(twin, q, "given"), error_between(theirs[q], ours[p]))
        for p, q in pairing.inputs(call).items()
    ]
    return max(options, key=lambda option: option[2], default=None)


def _search(
    pairing: Pairing,
    maker: Call,
    stated: torch.dtype | None,
    wrong: tuple[Target, Target, float] | None,
) -> Culprit:
    if wrong is None:
        return Culprit("the models lay the wrong tensor out in different ways")
    dtype = precisions(pairing, stated)[maker]
    return OperationSearch(pairing, maker.going(False), wrong[:2], dtype).culprit(wrong[2])


def _brief(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:120]}"
