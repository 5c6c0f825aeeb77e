"""Exercises that check a reader's answer."""

from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from typing import Any

from helpers.chapter.text import card, emit


@dataclass(frozen=True)
class Exercise:
    """`accepts(answer)` decides, by running the experiment where it can. `hint` follows a miss."""

    accepts: Callable[[Any], Any]
    hint: str

    def check(self, answer: Any) -> None:
        """Tell the reader how their answer did. `...` stands for no answer yet."""
        if answer is ...:
            _say("your turn", "In JupyterLab, put your answer for ... and run the cell.", "quiet")
            return
        try:
            right, trouble = bool(self.accepts(answer)), ""
        except Exception as error:
            right, trouble = False, f"Trying it raised {type(error).__name__}: {error}. "
        if right:
            _say("right", "The answer passes the check.", "good")
        else:
            _say("not yet", f"{trouble}Hint: {self.hint}", "warn")

    def solution(self, answer: Any) -> None:
        """The book's own answer. If it is wrong, the notebook fails."""
        if not self.accepts(answer):
            raise AssertionError("the solution does not pass its exercise's check")
        _say("right", "The solution passes the check.", "good")


def _say(heading: str, text: str, tone: str) -> None:
    emit(card(heading, escape(text), tone), f"{heading}: {text}")
