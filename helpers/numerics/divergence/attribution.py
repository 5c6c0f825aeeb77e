"""Tell the modules that make an error from those that inherit it, by experiment.

Model B runs again, and each module's output is replaced by model A's as soon as it has been
measured. No error can then travel, so any that remains was made on the spot. In one more such
run, A's values are moved by one rounding step, which shows how much each module magnifies that.
"""

import math
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from helpers.numerics.comparison import compare
from helpers.numerics.divergence.tracing import Call, Run, Select, Trace, Values
from helpers.numerics.tolerance import allowance, nudged, relative_error

OWN_STEPS = 3  # what one module's rounding adds, in steps of the dtype
GROWTH = 4  # how many times the effect of one step in its inputs a module may be off


class Verdict(NamedTuple):
    """What a call made when no earlier error reached it. `maker` is None for the inputs."""

    own_error: float
    faulty: bool
    maker: Call | None


def error_between(b: Tensor, a: Tensor) -> float:
    """The relative error of `b`, with the last axis as a row. Other shapes are infinitely far."""
    if a.shape != b.shape:
        return math.inf
    return relative_error(*(torch.atleast_2d(values).flatten(0, -2) for values in (b, a)))


class Isolated:
    """Model B's modules, each cut off from the errors of the others."""

    def __init__(self, a: Trace, run_b: Run, dtypes: dict[Call, torch.dtype], exact: bool) -> None:
        self.a, self.dtypes, self.exact = a, dtypes, exact
        self.select, seeds = run_b.select, count()

        def patch(call: Call, path: str, values: Tensor, nudge: bool = False) -> Tensor:
            if (right := a.made.get(call, {}).get(path)) is None:
                return values
            if nudge and right.is_floating_point() and values.is_floating_point():
                right = nudged(right.to(values.dtype), dtypes[call], next(seeds))
            return _with_part(values, right, self.select)

        self.plain = Trace(run_b.copied(), patch)
        self.nudged = self.plain if exact else Trace(run_b.copied(), partial(patch, nudge=True))

    def verdict(self, call: Call, path: str) -> Verdict:
        error, faulty = self._judge(call, path, self.a.made, self.plain.made, self.nudged.made)
        maker: Call | None = call
        while faulty and maker and self._was_given_an_error(maker):
            maker = self.plain.caller[maker]  # the fault lies in the code that prepared the input
        return Verdict(error, faulty, maker)

    def _was_given_an_error(self, call: Call) -> bool:
        ours, theirs = self.a.given[call], self.plain.given[call]
        return any(
            self._judge(call, path, self.a.given, self.plain.given, self.nudged.given)[1]
            for path in ours.keys() & theirs.keys()
            if ours[path].shape == theirs[path].shape
            and ours[path].is_floating_point() == theirs[path].is_floating_point()
        )

    def _judge(self, call: Call, path: str, *traces: Values) -> tuple[float, bool]:
        """B's error at one place, and whether that is more than rounding explains."""
        a, b, moved = (trace[call][path] for trace in traces)
        if self.exact:
            return error_between(b, a), not compare(b, a).equal
        if a.is_floating_point() and b.is_floating_point() and a.dtype != b.dtype:
            lowest = max(torch.finfo(a.dtype).min, torch.finfo(b.dtype).min)
            a = a.double().clamp(min=lowest)  # a mask holds its own dtype's lowest value
            b = b.double().clamp(min=lowest)
        error = error_between(b, a)
        limit = allowance(self.dtypes.get(call, a.dtype), OWN_STEPS) if a.is_floating_point() else 0
        if limit < error < math.inf:
            shift = (moved.double() - b.double()).nan_to_num(0.0, 0.0, 0.0)
            limit += GROWTH * error_between(a + shift, a)
        return error, error > limit


def _with_part(values: Tensor, part: Tensor, select: Select | None) -> Tensor:
    """A copy of `values` in which what `select` picks has become `part`. Gradients pass through."""
    if not values.is_floating_point() and values.shape != part.shape:
        return values  # indices into another layout would not be valid here
    twin, part = values.clone(), part.to(values)
    with torch.no_grad():
        if select is None:
            twin.copy_(part)
            return twin
        places = torch.arange(values.numel(), device=values.device).reshape(values.shape)
        twin.put_(select(places), part)
        if not compare(select(twin), part).equal:
            raise ValueError("select does more than pick values")
    return twin
