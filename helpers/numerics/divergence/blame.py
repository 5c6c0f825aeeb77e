"""Follow a fault further back than the isolating experiment can."""

from contextlib import suppress

from helpers.numerics.comparison import compare
from helpers.numerics.divergence.likeness import are_alike, kind_of
from helpers.numerics.divergence.pairing import Pairing, forward_calls, main_output
from helpers.numerics.divergence.tracing import MODEL, Call, Trace
from helpers.numerics.nonfinite import NonFinite, first_nonfinite


def nan_origin(b: Trace) -> NonFinite | None:
    """Where B's NaN began. That may lie outside what `select` picks."""
    with suppress(Exception), b.run.from_start() as run:
        args, kwargs = run.inputs()
        return first_nonfinite(run.model, *args, kwargs=kwargs, loss=run.loss)
    return None


def overwriter(pairing: Pairing, victim: Call) -> tuple[Call, bool] | None:
    """A call of B that, unlike A's, overwrote a tensor of the victim's, and if autograd knew."""
    b, twin = pairing.b, pairing.calls.get(victim.going(False))
    if twin is None:
        return None
    inside = [call for call in forward_calls(b) if b.caller[call] == twin]
    held = [
        x for call in (twin, *inside) for side in (b.given, b.made) for x in side[call].values()
    ]
    as_in_a = {pairing.calls.get(call) for call, _ in pairing.a.overwrote}
    for (call, path), known in b.overwrote.items():
        lost = b.given[call][path]
        if call in as_in_a or call in (twin, MODEL):
            continue
        if any(x.shape == lost.shape and compare(x, lost).equal for x in held):
            return call, known
    return None


def guess_counterparts(pairing: Pairing, fault: Call) -> tuple[Call, Call] | None:
    """Two unpaired calls that are given the same values and make others, before a known fault.

    That happens in correct ports too, where a later step undoes it. So it is only used to place
    a fault, never to raise one, and not inside a call that agrees.
    """
    a, b = pairing.a, pairing.b
    order = forward_calls(a)
    earlier = order[: order.index(fault)]
    agree = [call for call in earlier if call in pairing.calls and _agrees(pairing, call)]
    ours, theirs = pairing.left_over()
    guesses = {}
    for call in set(earlier) & set(ours):
        if not set(_callers(a, call)) & set(agree):
            twins = [twin for twin in theirs if _same_job(a, call, b, twin)]
            if twins:
                guesses[call] = min(twins, key=lambda twin: _how_far(a, call, b, twin))
    candidates = [call for call in earlier if call in guesses]
    if not candidates:
        return None
    last = order.index(agree[-1]) if agree else -1
    best = next((call for call in candidates if order.index(call) > last), candidates[-1])
    best = next((call for call in candidates if best in _callers(a, call)), best)
    return best, guesses[best]


def _agrees(pairing: Pairing, call: Call) -> bool:
    ours, theirs = main_output(pairing.a, call), main_output(pairing.b, pairing.calls[call])
    return ours is not None and theirs is not None and are_alike(ours, theirs)


def _same_job(a: Trace, call: Call, b: Trace, twin: Call) -> bool:
    ours, theirs = main_output(a, call), main_output(b, twin)
    if ours is None or theirs is None or kind_of(ours) != kind_of(theirs):
        return False
    first = next(iter(a.given[call].values()), None)
    return first is not None and any(are_alike(first, x) for x in b.given[twin].values())


def _how_far(a: Trace, call: Call, b: Trace, twin: Call) -> tuple[bool, float]:
    """Prefer a call that has submodules if ours has, and then the nearest values."""
    nested = [one in trace.caller.values() for trace, one in ((a, call), (b, twin))]
    error = compare(main_output(b, twin), main_output(a, call)).rel_l2
    return nested[0] != nested[1], error


def _callers(trace: Trace, call: Call) -> list[Call]:
    caller = trace.caller[call]
    return [caller, *_callers(trace, caller)] if caller else []
