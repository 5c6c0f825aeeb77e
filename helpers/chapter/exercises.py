"""Exercises that check a reader's answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from helpers.chapter.text import card, emit
from helpers.runtime.text import in_short


@dataclass(frozen=True)
class Exercise:
    """An exercise. `accepts(answer)` decides whether an answer is right. `hint` follows a miss."""

    accepts: Callable[[Any], Any]
    hint: str

    def check(self, answer: Any) -> None:
        """Tell the reader how their answer did. `...` stands for no answer yet."""
        if answer is ...:
            _say(
                "your turn",
                "Put your answer in place of the three dots, and run the cell.",
                "quiet",
            )
            return
        right, trouble = self._try(answer)
        if right:
            _say("right", "The answer passes the check.", "good")
        else:
            _say("not yet", f"{trouble}Hint: {self.hint}", "warn")

    def solution(
        self, answer: Any, *, also: Sequence[Any] = (), wrong: Sequence[Any] = (), within: float = 0
    ) -> None:
        """Test the check on the book's own answers. It shows nothing, and so gives nothing away.

        If `answer` is written as a number, a list of numbers or text, the page takes answers too.

        Args:
            also: Other right answers.
            wrong: Plausible wrong answers. With text, the page offers them as choices.
            within: How far from a numeric `answer` the page lets a reader be.

        Raises:
            AssertionError: The check refuses a right answer, or accepts a wrong one.
        """
        edges = [answer - within, answer + within] if within else []
        for right in [answer, *also, *edges]:
            if not self.accepts(right):
                raise AssertionError("the solution does not pass its exercise's check")
        for number, mistake in enumerate(wrong, 1):
            if self._try(mistake)[0]:
                raise AssertionError(f"the exercise's check accepts wrong answer {number}")

    def _try(self, answer: Any) -> tuple[bool, str]:
        try:
            return bool(self.accepts(answer)), ""
        except Exception as error:
            return False, f"Trying it raised {in_short(error)}. "


def _say(heading: str, text: str, tone: str) -> None:
    emit(card(heading, escape(text), tone), f"{heading}: {text}")
