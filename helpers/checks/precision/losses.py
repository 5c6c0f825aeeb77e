"""The precision that a tensor has lost: how it is measured, a piece at a time, and reported."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import ClassVar

import torch
from jaxtyping import Shaped
from torch import Tensor

from helpers.numerics.report import CheckReport, Printable
from helpers.numerics.tensors import dtype_name
from helpers.numerics.working_dtype import HALVES
from helpers.runtime.text import counted, some_of

PIECE = 2**20  # values in memory at once
SAMPLE = 2**16  # distinct values are counted among this many
NARROW = (torch.float32, *HALVES, torch.float8_e4m3fn, torch.float8_e5m2)
# The casts that a tensor may have been through, on its way to the dtype that it has.
CAST_CHAINS = ((), *((dtype,) for dtype in NARROW), HALVES, HALVES[::-1])
SHOWN = 5  # tensors of one finding in the text report
MEANINGS = {
    "overflowed": "with values beyond the range of a dtype",
    "different": "with other values, which no rounding explains: is it the right checkpoint?",
    "widened": "rounded and then upcast again, so the dtype looks right",
    "narrowed": "rounded to a narrower dtype",
    "quantised": "quantised after the checkpoint was written; the error was not measured",
    "rounding": "rounded, within the tolerance",
}

Values = Shaped[Tensor, " values"]
Pieces = Callable[[], Iterable[tuple[Values, Values]]]  # the source's values, and the model's


@dataclass(frozen=True, repr=False)
class LostPrecision(Printable):
    """A tensor whose values are not those of its source.

    Attributes:
        name: Its name in the model, without wrappers.
        kind: The finding that it belongs to.
        source: Its dtype in the checkpoint or, if it is `computed`, in the model's own code.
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
        """The dtypes that it went through, such as "float32 -> bfloat16 -> float32"."""
        return " -> ".join([self.source, *self.through, self.held])

    def __str__(self) -> str:
        facts = [self.route]
        if self.computed:
            facts[0] += " (a buffer that the model computes)"
        if self.kind == "different":
            facts.append(f"{self.changed:,} of {self.size:,} values differ")
        elif self.distinct:
            among = f" in the first {SAMPLE:,}" if self.size > SAMPLE else ""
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


@dataclass(frozen=True, repr=False)
class PrecisionReport(CheckReport):
    """What a model has lost. `evidence` has each finding's tensors, worst first.

    Attributes:
        losses: Every tensor that is not as its source has it, by name, worst first.
        intact: The tensors whose every value is its source's.
        uncompared: Why each of the model's other tensors was not compared. `reasons` sums it up.
        unused: The checkpoint's tensors that were not found in the model.
        unverified: Those of `uncompared` that came from the checkpoint, or stand for a tensor that
            did. While there are any, the result is inconclusive and not `ok`.
    """

    losses: Mapping[str, LostPrecision] = field(default_factory=dict)
    intact: tuple[str, ...] = ()
    uncompared: Mapping[str, str] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    unverified: tuple[str, ...] = ()
    names: ClassVar[Collection[str]] = tuple(MEANINGS)

    @property
    def ok(self) -> bool:
        """Whether nothing was found but `rounding`, and no loaded tensor went uncompared."""
        return super().ok and not self.unverified

    def __str__(self) -> str:
        first, rest = super().__str__().split("\n", 1)
        if super().ok and self.unverified:
            first = first.replace("NOT OK", "INCONCLUSIVE")
        if self.uncompared:
            first += f" ({counted(len(self.uncompared), 'tensor')} not compared)"
        return f"{first}\n{rest}"

    def _not_looked_for(self) -> frozenset[str]:
        """Return every finding if a tensor was skipped. An older record has no `incomplete`."""
        return frozenset(self.names if self.uncompared else ())

    def _evidence_lines(self) -> Iterator[str]:
        for kind, losses in self.evidence.items():
            # Apart, so that a small error in a RoPE frequency is not crowded out.
            stored = [loss for loss in losses if not loss.computed]
            computed = [loss for loss in losses if loss.computed]
            heading = f"{kind}: {counted(len(losses), 'tensor')} {MEANINGS[kind]}"
            if rest := Counter(loss.route for loss in stored[SHOWN:] + computed[SHOWN:]):
                routes = some_of(f"{count:,} {route}" for route, count in rest.most_common())
                heading += f" (the worst follow; .losses also has {routes})"
            yield heading
            yield from (f"  {loss}" for loss in stored[:SHOWN] + computed[:SHOWN])


def can_hold(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Return whether `dtype` has every value of `other`. Neither 16-bit float holds the other."""
    if not (dtype.is_floating_point and other.is_floating_point):
        return dtype.itemsize >= other.itemsize
    ours, theirs = torch.finfo(dtype), torch.finfo(other)
    return ours.eps <= theirs.eps and ours.max >= theirs.max


def in_pieces(
    source: Shaped[Tensor, "*shape"], held: Shaped[Tensor, "*shape"]
) -> Iterator[tuple[Values, Values]]:
    """Yield the two tensors side by side, a piece at a time, on the CPU."""
    expected, actual = source.flatten().split(PIECE), held.flatten().split(PIECE)
    for ours, theirs in zip(expected, actual, strict=True):
        yield ours.cpu(), theirs.cpu()


def measure(name: str, pieces: Pieces, computed: bool = False) -> LostPrecision | None:
    """Return what the tensor has lost, or None if every value is its source's."""
    if all(_equal(source, held) for source, held in pieces()):
        return None
    tally = _Tally()
    for source, held in pieces():
        tally.add(source, held)
    if not tally.chains:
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
        through=tuple(map(dtype_name, tally.chains[0])) if tally.chains else (),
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
    return not _unequal(_as_float64(a), _as_float64(b)).any()


def _unequal(a: Values, b: Values) -> Values:
    return (a != b) & ~(a.isnan() & b.isnan())


def _as_float64(values: Values) -> Values:
    return torch.view_as_real(values).flatten().double() if values.is_complex() else values.double()


class _Tally:
    """Running totals over a tensor's pieces, and the chains of casts that explain them all."""

    def __init__(self) -> None:
        self.chains: list[tuple[torch.dtype, ...]] = list(CAST_CHAINS)
        self.samples: tuple[list[Values], list[Values]] = ([], [])
        self.size = self.changed = self.overflowed = self.flushed = self.finite = 0
        self.mean = self.deviations = self.errors = 0.0

    def add(self, source: Values, held: Values) -> None:
        if source.is_complex() or held.is_complex():
            self.chains = []
            source, held = source.to(torch.complex128), held.to(torch.complex128)
        self.chains = [one for one in self.chains if _explains(one, source, held)]
        before, after = _as_float64(source), _as_float64(held)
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
            delta, total = float(before.mean()) - self.mean, self.finite + count
            self.deviations += float(before.var(correction=0)) * count
            self.deviations += delta * delta * count * self.finite / total
            self.mean, self.finite = self.mean + delta * count / total, total
            self.errors += float((after - before).square().sum())

    def error(self) -> float:
        """Return the root mean square of the change, over the source's standard deviation."""
        scale = self.deviations or self.mean * self.mean * self.finite
        return math.sqrt(self.errors / scale) if scale and not self.overflowed else math.inf


def _explains(chain: tuple[torch.dtype, ...], source: Values, held: Values) -> bool:
    """Return whether these casts turn the source into exactly the values that are held."""

    def holds(part: slice) -> bool:
        rounded = reduce(lambda values, to: values.to(to), (*chain, held.dtype), source[part])
        return _equal(rounded, held[part])

    return holds(slice(256)) and holds(slice(None))  # the first few rule out most chains
