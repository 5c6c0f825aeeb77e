"""Measure how much each module of the trusted model magnifies one rounding step in its inputs."""

from collections.abc import Collection, Iterator
from contextlib import nullcontext, suppress
from functools import cache, cached_property
from itertools import count

import torch
from torch import Tensor

from helpers.numerics.comparison import compare
from helpers.numerics.distances import as_rows
from helpers.numerics.divergence.tracing import MODEL, Call, Place, Trace
from helpers.numerics.model_run import Select
from helpers.numerics.noise import perturb
from helpers.numerics.tensors import coarsest, is_fp8, is_inexact, is_plain
from helpers.numerics.ties import Choice, OpRecorder, Ties, replaying
from helpers.numerics.wrappers import is_sealed

FP8_STEPS = 0.25  # one rounding, which is all that a value gets in FP8
TIE_RUNS = 2
PUSH_STEPS = 3  # a whole number that moves under a push of this many steps is a near-tie
PUSHES = 3
NOT_REPEATED = 0.03  # far more than the order of atomic adds changes one module's output


class Sensitivity:
    """Runs model A again with each output moved by a step, and paired ones reset beforehand.

    It is A's sensitivity and not B's, since an unstable formula would otherwise excuse itself.
    """

    def __init__(self, a: Trace, paired: Collection[Place], coarse_inputs: Collection[str]) -> None:
        self.a, self.paired, self.coarse_inputs = a, paired, coarse_inputs
        self.run = a.run._replace(opened=True)
        self._ran_sealed = not a.run.opened and any(map(is_sealed, a.run.model.modules()))
        self.moved, self.pushed = cache(self._moved), cache(self._pushed)
        self.rounded = cache(lambda dtype: self._moved(dtype, 0, steps=0)[0])

    @cached_property
    def clean(self) -> tuple[Trace, list[Choice]]:
        """The same run with nothing moved, and the choices that it makes."""
        with suppress(Exception), OpRecorder() as watch:
            return self._trace(torch.float64, 0, steps=0), watch.choices
        return self._trace(torch.float64, 0, steps=0), []

    def shifts(self, dtype: torch.dtype, place: Place, given: bool) -> Iterator[Tensor]:
        """How far one step of `dtype` moves a tensor that a call made, or was given.

        For a gradient, also how far rounding to it does: that can tie the values of a max-pool.
        """
        if (shift := self.shift(self.moved(dtype, 0)[0], place, given)) is not None:
            yield shift
        if (
            place[0].backward
            and (shift := self.shift(self.rounded(dtype), place, given)) is not None
        ):
            yield shift

    def shift(self, moved: Trace, place: Place, given: bool) -> Tensor | None:
        """How far a tensor of a moved run is from where it was."""
        before, after = (
            (trace.given if given else trace.made).get(place[0], {}).get(place[1])
            for trace in (self.clean[0], moved)
        )
        if before is None or after is None or before.shape != after.shape:
            return None
        first = (
            before
            if given or place[0].backward or self._ran_sealed
            else self.a.made[place[0]][place[1]]
        )
        if first.shape == before.shape and compare(before, first).rel_l2 > NOT_REPEATED:
            raise ValueError("model A does not repeat itself, so a shift would measure its state")
        wide = torch.promote_types(
            torch.float32, torch.float32 if is_fp8(after.dtype) else after.dtype
        )
        return (after.to(wide) - before.to(wide)).nan_to_num(0.0, 0.0, 0.0)

    def ties(self, dtype: torch.dtype) -> Ties:
        ties = Ties(dtype)
        if choices := self.clean[1]:
            ties.add(choices, [self.moved(dtype, seed)[1] for seed in range(TIE_RUNS)])
        return ties

    def _pushed(self, dtype: torch.dtype) -> list[Trace]:
        """Runs that are pushed to either side, with their choices left free."""
        pushes = [(seed, sign * PUSH_STEPS) for seed in range(PUSHES) for sign in (1, -1)]
        return [self._trace(dtype, seed, steps) for seed, steps in pushes]

    def _moved(self, dtype: torch.dtype, seed: int, steps: float = 1) -> tuple[Trace, list[Choice]]:
        watch = OpRecorder(replaying(self.clean[1]))
        with watch if self.clean[1] else nullcontext():
            steps *= FP8_STEPS if is_fp8(dtype) else 1
            return self._trace(dtype, seed, steps), watch.choices

    def _trace(self, dtype: torch.dtype, seed: int, steps: float) -> Trace:
        seeds = count(seed << 20)

        def patch(call: Call, path: str, values: Tensor) -> Tensor:
            if (call, path) in self.paired:
                values = with_part(values, self.a.made[call][path], self.run.select)
            if call == MODEL and path.startswith("given") and path[5:] not in self.coarse_inputs:
                return values
            if not is_inexact(values.dtype) or coarsest([dtype, values.dtype]) != dtype:
                return values
            if steps:
                moved = perturb(values.detach(), dtype, next(seeds), steps, evenly=abs(steps) <= 1)
            else:
                moved = values.detach() if values.is_complex() else values.detach().to(dtype)
            return with_part(values, moved, None)

        return Trace(self.run, patch)


def with_part(values: Tensor, part: Tensor, select: Select | None) -> Tensor:
    """`values`, or a copy, in which what `select` picks is `part`. Gradients pass through."""
    picked = select(values) if select else values
    if picked.shape != part.shape or _are_equal(picked, part):
        return values
    if not is_inexact(values.dtype) and values.shape != part.shape:
        return values  # indices into another layout would not be valid here
    if values.is_floating_point() and part.is_floating_point() and values.dtype != part.dtype:
        top = torch.finfo(values.dtype).max  # a mask holds its own dtype's lowest value
        wide = part.double()
        part = wide.where(wide.isinf(), wide.clamp(-top, top))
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


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """`compare` goes on to measure a difference, which takes most of a nudged run's time."""
    simple = is_plain(a) and is_plain(b) and a.dtype == b.dtype and a.itemsize > 1
    if simple and a.is_floating_point() and not a.isnan().any():
        return torch.equal(a, b.to(a.device))
    return compare(a, b).equal


def tipped_rows(a: Tensor, b: Tensor | None, pushed: list[Tensor | None]) -> Tensor | None:
    """The rows in which whole numbers differ. None unless some push changes those numbers too."""
    others = [x for x in pushed if x is not None and x.shape == a.shape]
    if b is None or not others:
        return None
    wide = a.shape[-1] > 1 if a.ndim > 1 else False

    def rows(values: Tensor) -> Tensor:
        return as_rows(values.long()) if wide else values.long().reshape(-1, 1)

    def changes(values: Tensor) -> Tensor:
        """Each value, and in a last column whether the row is another set."""
        other_set = (rows(values).sort().values != rows(a).sort().values).any(1, keepdim=True)
        return torch.cat([rows(values) != rows(a), other_set], dim=1)

    unsteady = torch.stack([changes(x) for x in others]).any(0)
    return None if (changes(b) & ~unsteady).any() else changes(b).any(1)
