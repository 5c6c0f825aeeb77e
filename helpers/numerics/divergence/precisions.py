"""The precision that each call of a pair of models works in."""

from functools import cache

import torch

from helpers.numerics.divergence.pairing import Pairing, forward_calls
from helpers.numerics.divergence.tracing import Call, Trace
from helpers.numerics.tensors import coarsest, is_fp8


def precisions(pairing: Pairing, stated: torch.dtype | None) -> dict[Call, torch.dtype]:
    """For each call of model A, the coarsest dtype that it or its counterpart handles.

    FP8 only stores values. It counts where one model hands a call FP8 and the other does not.
    """
    handled = cache(_handled)
    found = {}
    for call in forward_calls(pairing.a):
        sides = [(pairing.a, call)]
        sides += [(pairing.b, pairing.calls[call])] if call in pairing.calls else []
        working = set().union(*(handled(trace)[0][own] for trace, own in sides))
        stored = [handled(trace)[1][own] for trace, own in sides]
        dtype = coarsest([stated, *working, *(stored[0] ^ stored[-1])])
        found[call] = found[call.going(True)] = dtype
    return found


def _handled(trace: Trace) -> tuple[dict[Call, set[torch.dtype]], dict[Call, set[torch.dtype]]]:
    """The dtypes anywhere inside each call, and the FP8 dtypes that reach its own code."""
    working = {call: set(dtypes) for call, dtypes in trace.dtypes.items()}
    stored: dict[Call, set[torch.dtype]] = {call: set() for call in working}
    for call in forward_calls(trace):
        given, made = ({x.dtype for x in side[call].values()} for side in (trace.given, trace.made))
        working[call] = {dtype for dtype in working[call] | given | made if not is_fp8(dtype)}
        stored[call] |= set(filter(is_fp8, given))
        if caller := trace.caller[call]:
            working[caller] |= working[call]
            stored[caller] |= set(filter(is_fp8, made))
    return working, stored
