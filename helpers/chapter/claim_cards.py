"""How a claim looks on the page."""

from collections.abc import Mapping
from html import escape
from typing import Any

from helpers.chapter.text import card, emit
from helpers.values import worded

TONES = {"held": "good", "failed": "bad", "not reproduced": "warn", "not run": "quiet"}


def show_claim(stored: Mapping[str, Any]) -> None:
    """Show a claim's card, with the claim itself in the output's metadata."""
    sentence, detail = stored["sentence"], details(stored)
    body = f"{escape(sentence)}<br><small>{escape(detail)}</small>"
    heading = f"claim {stored['id']}: {stored['status']}"
    html = card(heading, body, TONES[stored["status"]])
    emit(html, f"{heading}\n{sentence}\n{detail}", claim=dict(stored))


def details(stored: Mapping[str, Any]) -> str:
    """What was measured and what was expected, or what the claim needs."""
    if stored["status"] == "not run":
        return f"Needs {stored['needs']}."
    measured = f"{worded(stored['value'])} {stored['unit']}".strip().removesuffix(".")
    detail = f"Measured: {measured}. Expected: {stored['condition']}."
    if on := stored["depends_on"]:
        detail += f" Depends on {'the card' if on == 'card' else f'the version of {on}'}."
    return detail
