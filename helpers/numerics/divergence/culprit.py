"""Where, inside a module or inside the compiler, a difference is made."""

from typing import NamedTuple

from helpers.numerics.divergence.source_line import Line


class Culprit(NamedTuple):
    """What `Divergence` says beyond the module. Its attributes of the same names explain these."""

    explanation: str
    operation: str | None = None
    line: Line | None = None
    line_a: Line | None = None
    candidates: tuple[tuple[str, Line | None], ...] = ()
    stage: str | None = None
    subsystem: str | None = None
