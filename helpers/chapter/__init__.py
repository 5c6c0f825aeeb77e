"""What a notebook shows: claims, tables, figures, widgets and exercises."""

from helpers import needs
from helpers.chapter.claims import Need, claim, error_of
from helpers.chapter.conditions import Condition, at_least, at_most, between, contains, equals
from helpers.chapter.exercises import Exercise
from helpers.chapter.figures import COLORS, figure, pipeline, show, slider
from helpers.chapter.run_facts import environment, start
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
