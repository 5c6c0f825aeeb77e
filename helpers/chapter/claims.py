"""A chapter's conclusions, each checked where it is made."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from typing import Any

from helpers.chapter.conditions import Condition
from helpers.chapter.text import card, emit
from helpers.machine import version
from helpers.values import plain, worded

TONES = {"held": "good", "failed": "bad", "not reproduced": "warn", "not run": "quiet"}


class ClaimFailed(AssertionError):
    """A claim that must always hold did not."""


@dataclass(frozen=True)
class Need:
    """Something that a step needs. It is true if this run has it."""

    name: str
    met: bool

    def __bool__(self) -> bool:
        return bool(self.met)

    def __and__(self, other: "Need") -> "Need":
        missing = [need.name for need in (self, other) if not need]
        names = dict.fromkeys(missing or [self.name, other.name])
        return Need(" and ".join(names), not missing)


def claim(
    id: str,
    sentence: str,
    value: Any,
    condition: Condition,
    *,
    unit: str = "",
    needs: Need | None = None,
    depends_on: str | None = None,
) -> None:
    """Check a conclusion, show it and store it in the notebook.

    Args:
        id: Lower-case words joined by hyphens. Prose quotes the value as `{{id}}`.
        sentence: What is claimed.
        value: What was measured, or a function that measures it.
        condition: What the value must satisfy.
        unit: Words to show after the value.
        needs: If this is not met, the claim is `not run` and `value` is not called.
        depends_on: "card", or the name of a library. A miss is then `not reproduced`.

    Raises:
        ClaimFailed: The condition does not hold, and the claim depends on nothing.
    """
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", id):
        raise ValueError(f"a claim's id is lower-case words joined by hyphens, not {id!r}")
    if needs is not None and not needs:
        status, value, detail = "not run", None, f"Needs {needs.name}."
    else:
        value = plain(value() if callable(value) else value)
        missed = "not reproduced" if depends_on else "failed"
        status = "held" if condition.test(value) else missed
        measured = f"{worded(value)} {unit}".strip().removesuffix(".")
        detail = f"Measured: {measured}. Expected: {condition.words}."
        if depends_on:
            on = "the card" if depends_on == "card" else f"the version of {depends_on}"
            detail += f" Depends on {on}."
    stored = {
        "id": id,
        "sentence": sentence,
        "status": status,
        "value": value,
        "unit": unit,
        "condition": condition.words,
        "needs": None if needs is None else needs.name,
        "depends_on": depends_on,
        "version": version(depends_on) if depends_on not in (None, "card") else None,
    }
    body = f"{escape(sentence)}<br><small>{escape(detail)}</small>"
    heading = f"claim {id}: {status}"
    emit(card(heading, body, TONES[status]), f"{heading}\n{sentence}\n{detail}", claim=stored)
    if status == "failed":
        raise ClaimFailed(f"{id}: {sentence} {detail}")


def error_of(call: Callable[[], Any]) -> str:
    """The type and message of the exception that `call` raises, or "no error".

    Use it as a claim's value, so that an error which does not come fails the claim.
    """
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    return "no error"
