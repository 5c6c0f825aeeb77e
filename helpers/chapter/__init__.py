"""What a notebook shows: claims, tables, figures, widgets and exercises."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from helpers import needs
    from helpers.chapter.claims import (
        Condition,
        Need,
        at_least,
        at_most,
        between,
        claim,
        contains,
        equals,
        error_of,
    )
    from helpers.chapter.exercises import Exercise
    from helpers.chapter.figures import COLORS, figure, pipeline, show, slider
    from helpers.chapter.startup import environment, start
    from helpers.chapter.text import excerpt, listing, note, table
    from helpers.runtime.editing import edited_copy

__all__ = [
    "COLORS",
    "Condition",
    "Exercise",
    "Need",
    "at_least",
    "at_most",
    "between",
    "claim",
    "contains",
    "edited_copy",
    "environment",
    "equals",
    "error_of",
    "excerpt",
    "figure",
    "listing",
    "needs",
    "note",
    "pipeline",
    "show",
    "slider",
    "start",
    "table",
]

_HOMES = ("claims", "exercises", "figures", "startup", "text")


def __getattr__(name: str) -> Any:
    """Load every name when the first is used, since the command line needs none of them.

    They load together so that any import from here sets the book's style for figures.
    """
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = [import_module(f"{__name__}.{home}") for home in _HOMES]
    homes.append(import_module("helpers.runtime.editing"))
    return next(vars(home)[name] for home in homes if name in vars(home))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
