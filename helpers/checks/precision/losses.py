"""What one tensor has lost, measured a piece at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

import torch
from jaxtyping import Shaped
from torch import Tensor

from helpers.numerics.report import Printable
from helpers.numerics.tensors import dtype_name
from helpers.numerics.working_dtype import HALVES

PIECE = 2**20  # values in memory at once
SAMPLE = 2**16  # distinct values are counted among this many
NARROW = (torch.float32, *HALVES, torch.float8_e4m3fn, torch.float8_e5m2)
# The dtypes that a tensor may have been through, on its way to the one that it has.
DETOURS = ((), *((dtype,) for dtype in NARROW), HALVES, HALVES[::-1])

Values = Shaped[Tensor, " values"]
Pieces = Callable[[], Iterable[tuple[Values, Values]]]  # the source's values, and the model's


@dataclass(frozen=True, repr=False)
class LostPrecision(Printable):
    """A tensor whose values are not those of its source.

    Attributes:
        name: Its name in the model, without wrappers.
        kind: The finding that it belongs to.
        source: Its dtype in the checkpoint or, if it is `computed`, as the model's code makes it.
        held: Its dtype in the model.
        through: The dtypes in between, whose rounding gives exactly the values that are held.
        size: How many values it has.
        changed: How many of them differ. It and the rest are None for a quantised tensor.
        distinct: How many distinct values the source has, and the model, among the first 65,536.
        error: The root mean square of the change, over the source's standard deviation. For a
            constant tensor it is over the constant's size.
        overflowed: How many finite values are no longer finite.
        flushed: How many values have become zero.
        computed: It is a buffer that no checkpoint holds.
    """

    name: str
    kind: str
    source: str
    held: str
    size: int
    through: tuple[str, ...] = ()
    changed: int | None = None
    distinct: tuple[int, int] | None = None
    error: float | None = None
    overflowed: int | None = None
    flushed: int | None = None
    computed: bool = False

    @property
    def route(self) -> str:
        return " -> ".join([self.source, *self.through, self.held])

    def __str__(self) -> str:
        facts = [self.route + " (a buffer that the model computes)" * self.computed]
        if self.kind == "different":
            facts.append(f"{self.changed:,} of {self.size:,} values differ")
        elif self.distinct:
            among = f" in the first {SAMPLE:,}" * (self.size > SAMPLE)
            facts.append(
                f"{self.distinct[1]:,} of {self.distinct[0]:,} distinct values left{among}"
            )
        if self.overflowed:
            facts.append(f"{self.overflowed:,} no longer finite")
        elif self.error is not None:
            share = 100 * self.error
            facts.append(f"error {share:{'.2g' if share < 10 else '.0f'}}% of the spread")
        if self.flushed:
            facts.append(f"{self.flushed:,} became zero")
        return f"{self.name}: {', '.join(facts)}"


def can_hold(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether every value of `other` is one of `dtype`. Neither 16-bit float holds the other."""
    if not (dtype.is_floating_point and other.is_floating_point):
        return dtype.itemsize >= other.itemsize
    ours, theirs = torch.finfo(dtype), torch.finfo(other)
    return ours.eps <= theirs.eps and ours.max >= theirs.max


def in_pieces(
    source: Shaped[Tensor, "*shape"], held: Shaped[Tensor, "*shape"]
) -> Iterator[tuple[Values, Values]]:
    for ours, theirs in zip(
        source.flatten().split(PIECE), held.flatten().split(PIECE), strict=True
    ):
        yield ours.cpu(), theirs.cpu()


def measure(name: str, pieces: Pieces, computed: bool = False) -> LostPrecision | None:
    """What the tensor has lost, or None if every value is its source's."""
    if all(_equal(source, held) for source, held in pieces()):
        return None
    tally = _Tally()
    for source, held in pieces():
        tally.add(source, held)
    if not tally.detours:
        kind = "different"
    elif tally.overflowed:
        kind = "overflowed"
    else:
        kind = "widened" if can_hold(held.dtype, source.dtype) else "narrowed"
    before, after = (len(torch.cat(one).nan_to_num().unique()) for one in tally.samples)
    return LostPrecision(
        name,
        kind,
        dtype_name(source.dtype),
        dtype_name(held.dtype),
        tally.size,
        through=tuple(map(dtype_name, tally.detours[0])) if tally.detours else (),
        changed=tally.changed,
        distinct=(before, after),
        error=tally.error(),
        overflowed=tally.overflowed,
        flushed=tally.flushed,
        computed=computed,
    )


def _equal(a: Values, b: Values) -> bool:
    if a.dtype == b.dtype and torch.equal(a, b):
        return True
    return not _unequal(_wide(a), _wide(b)).any()


def _unequal(a: Values, b: Values) -> Values:
    return (a != b) & ~(a.isnan() & b.isnan())


def _wide(values: Values) -> Values:
    return torch.view_as_real(values).flatten().double() if values.is_complex() else values.double()


class _Tally:
    """Running totals over a tensor's pieces, and the detours that still explain all of them."""

    def __init__(self) -> None:
        self.detours: list[tuple[torch.dtype, ...]] = list(DETOURS)
        self.samples: tuple[list[Values], list[Values]] = ([], [])
        self.size = self.changed = self.overflowed = self.flushed = self.finite = 0
        self.mean = self.deviations = self.errors = 0.0

    def add(self, source: Values, held: Values) -> None:
        if source.is_complex() or held.is_complex():
            self.detours = []
            source, held = source.to(torch.complex128), held.to(torch.complex128)
        self.detours = [one for one in self.detours if _explains(one, source, held)]
        before, after = _wide(source), _wide(held)
        if (room := SAMPLE - self.size) > 0:
            self.samples[0].append(before[:room].clone())
            self.samples[1].append(after[:room].clone())
        self.size += len(before)
        self.changed += int(_unequal(before, after).sum())
        self.flushed += int(((after == 0) & (before != 0)).sum())
        finite = before.isfinite() & after.isfinite()
        if not finite.all():
            self.overflowed += int((before.isfinite() & ~finite).sum())
            before, after = before[finite], after[finite]
        if count := len(before):  # Chan's update, which an offset in the values does not upset
            step, total = float(before.mean()) - self.mean, self.finite + count
            self.deviations += float(before.var(correction=0)) * count
            self.deviations += step * step * count * self.finite / total
            self.mean, self.finite = self.mean + step * count / total, total
            self.errors += float((after - before).square().sum())

    def error(self) -> float:
        scale = self.deviations or self.mean * self.mean * self.finite
        return math.sqrt(self.errors / scale) if scale and not self.overflowed else math.inf


def _explains(detour: tuple[torch.dtype, ...], source: Values, held: Values) -> bool:
    def holds(part: slice) -> bool:
        rounded = reduce(lambda values, to: values.to(to), (*detour, held.dtype), source[part])
        return _equal(rounded, held[part])

    return holds(slice(256)) and holds(slice(None))  # the first few rule out most detours
