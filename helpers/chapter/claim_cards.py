"""How a claim looks on the page."""

import re
from collections.abc import Mapping
from html import escape
from typing import Any

from helpers.chapter.text import card, emit
from helpers.values import worded

TONES = {"held": "good", "failed": "bad", "not reproduced": "warn", "not run": "quiet"}
GAP = re.compile(r"\{([^{}]*)\}")

latest: dict[str, Mapping[str, Any]] = {}  # each claim as this notebook last showed it


def show_claim(stored: Mapping[str, Any]) -> None:
    """Show a claim's card, with the claim itself in the output's metadata."""
    latest[stored["id"]] = stored
    html, text = claim_card(stored)
    emit(f'<div id="claim-{escape(stored["id"])}">{html}</div>', text, claim=dict(stored))


def claim_card(stored: Mapping[str, Any]) -> tuple[str, str]:
    """The card as HTML, and as plain text."""
    sentence, detail = stored["sentence"], details(stored)
    body = f"{escape(sentence)}<br><small>{escape(detail)}</small>"
    heading = f"claim {stored['id']}: {stored['status']}"
    return card(heading, body, TONES[stored["status"]]), f"{heading}\n{sentence}\n{detail}"


def details(stored: Mapping[str, Any]) -> str:
    """What was measured and what was expected, or what the claim needs."""
    if stored["status"] == "not run":
        return f"Needs {stored['needs']}."
    value, condition = stored["value"], stored["condition"]
    exactly = stored["status"] == "held" and _same_words(worded(value), condition)
    if exactly and isinstance(value, bool) and not stored["unit"]:
        detail = "Checked in this run."
    elif exactly:
        detail = f"Measured: {measured(stored)}. That is exactly what was expected."
    else:
        detail = f"Measured: {measured(stored)}. Expected: {condition}."
    if on := stored["depends_on"]:
        detail += f" Depends on {'the card' if on == 'card' else f'the version of {on}'}."
    return detail


def measured(stored: Mapping[str, Any]) -> str:
    """The value with its unit. A unit with gaps, such as "{0} before, {1} after", is a phrase."""
    value, unit = stored["value"], stored["unit"]
    if not GAP.search(unit):
        joint = "" if unit[:1] in ("%", "×") else " "
        return f"{worded(value)}{joint}{unit}".strip().removesuffix(".")
    parts = dict(enumerate(value)) if isinstance(value, list) else value
    parts = {str(key): part for key, part in parts.items()} if isinstance(parts, dict) else {}
    parts[""] = value
    if not set(GAP.findall(unit)) <= parts.keys():  # a miss may have another form
        return worded(value)
    return GAP.sub(lambda gap: _listed(parts[gap[1]]), unit)


def _listed(value: Any) -> str:
    if isinstance(value, list) and len(value) > 1 and not isinstance(value[0], list):
        return f"{worded(value[:-1])} and {worded(value[-1])}"
    return worded(value)


def _same_words(one: str, other: str) -> bool:
    """A record sorts a mapping's keys."""
    return sorted(one.split("; ")) == sorted(other.split("; "))
