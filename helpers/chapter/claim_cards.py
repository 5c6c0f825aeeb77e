"""How a claim looks on the page."""

from collections.abc import Mapping
from html import escape
from typing import Any

from helpers.chapter.text import card, emit
from helpers.values import measured, worded

TONES = {"held": "good", "failed": "bad", "not reproduced": "warn", "not run": "quiet"}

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


def _same_words(one: str, other: str) -> bool:
    """A record sorts a mapping's keys."""
    return sorted(one.split("; ")) == sorted(other.split("; "))
