"""The results of `benchmark`, as a table and as plots."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from helpers.numerics.report import Report
from helpers.performance.timing import Timing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Point:
    """One contender at one size. What was not measured is None.

    Attributes:
        status: "ok", "wrong", "out of memory" or "skipped".
        note: Why it was skipped, or how it is wrong.
        error: Its largest relative error against the reference.
        time: Its warm time.
        first_call: The seconds of its first call at this size, compilation included.
        peak: The most GPU bytes that a warm call held, beyond those live before it.
        retained: The GPU bytes that it kept after two calls, such as caches.
    """

    status: str
    note: str = ""
    error: float | None = None
    time: Timing | None = None
    first_call: float | None = None
    peak: int | None = None
    retained: int | None = None

    @property
    def compilation(self) -> float | None:
        """How many seconds longer the first call took than a warm one."""
        if self.time is None or self.first_call is None:
            return None
        return max(0.0, self.first_call - self.time.median)


@dataclass(frozen=True, repr=False)
class Benchmark(Report):
    """`result[name, size]` is a `Point`."""

    points: Mapping[tuple[str, Any], Point]
    reference: str

    def __getitem__(self, key: tuple[str, Any]) -> Point:
        return self.points[key]

    @property
    def findings(self) -> frozenset[tuple[str, Any]]:
        """The name and size of each point that is wrong."""
        return frozenset(key for key, point in self.points.items() if point.status == "wrong")

    @property
    def skipped(self) -> frozenset[tuple[str, Any]]:
        """Those of each point, other than the reference's, that was not checked."""
        unchecked = {key for key, point in self.points.items() if point.error is None}
        return frozenset(key for key in unchecked - self.findings if key[0] != self.reference)

    @property
    def ok(self) -> bool:
        """No point is wrong, and at least one was checked against the reference."""
        return not self.findings and any(p.error is not None for p in self.points.values())

    def speedup(self, name: str, size: Any, over: str | None = None) -> float | None:
        """Return the speed-up of `name` over `over` or the reference, or None unless both ran."""
        ours, theirs = self[name, size].time, self[over or self.reference, size].time
        return theirs.median / ours.median if ours and theirs else None

    def rows(self) -> list[dict[str, Any]]:
        """Return one row of text for each point."""
        return [
            {
                "size": size,
                "contender": name,
                "time": point.time or ": ".join(filter(None, [point.status, point.note])),
                "speed-up": _figure(self.speedup(name, size)),
                "compile, s": _figure(point.compilation),
                "peak, GiB": _figure(point.peak, 2**30),
                "kept, GiB": _figure(point.retained, 2**30),
            }
            for (name, size), point in self.points.items()
        ]

    def __str__(self) -> str:
        rows = self.rows()
        lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        checked = sum(p.status == "ok" and p.error is not None for p in self.points.values())
        counts = f"{checked} right, {len(self.findings)} wrong, {len(self.skipped)} not checked"
        return "\n".join(
            [*table, *self._version_lines(), f"{'ok' if self.ok else 'NOT OK'}: {counts}"]
        )

    def plot(self, names: Iterable[str] | None = None, xlabel: str = "size") -> "Figure":
        """Plot time, and on a GPU memory, by size. A cross above the plot means out of memory."""
        from matplotlib.figure import Figure

        names = list(names or dict.fromkeys(name for name, _ in self.points))
        sizes = list(dict.fromkeys(size for _, size in self.points))
        numeric = all(isinstance(size, int | float) and size > 0 for size in sizes)
        xs = sizes if numeric else [str(size) for size in sizes]
        panels = 2 if any(point.peak for point in self.points.values()) else 1
        figure = Figure(figsize=(6.2, 1 + 2.3 * panels), layout="constrained")
        axes = figure.subplots(panels, sharex=True, squeeze=False)[:, 0]
        for name in names:
            points = [self[name, size] for size in sizes]
            times = [point.time or Timing(math.nan, math.nan, math.nan) for point in points]
            (line,) = axes[0].plot(xs, [1e3 * t.median for t in times], "o-", ms=4, label=name)
            color = line.get_color()
            axes[0].vlines(xs, [1e3 * t.low for t in times], [1e3 * t.high for t in times], color)
            if panels == 2:
                peaks = [(point.peak or math.nan) / 2**30 for point in points]
                axes[1].plot(xs, peaks, "o-", ms=4, color=color)
            full = [x for x, p in zip(xs, points, strict=True) if p.status == "out of memory"]
            if full:
                above = {"transform": axes[-1].get_xaxis_transform(), "clip_on": False}
                label = f"{name}: out of memory"
                axes[-1].plot(full, [1.04] * len(full), "x", color=color, label=label, **above)
        for ax, label in zip(axes, ["time, ms", "peak memory, GiB"], strict=False):
            ax.set(ylabel=label, yscale="log", **({"xscale": "log"} if numeric else {}))
        axes[-1].set_xlabel(xlabel)
        figure.legend(loc="outside lower center", ncols=3)
        return figure


def _figure(value: float | None, unit: float = 1) -> str:
    return "" if value is None else f"{value / unit:.2f}"
