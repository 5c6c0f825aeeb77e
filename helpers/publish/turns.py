"""Chapters that run side by side take turns: while one times something, the others wait."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from helpers.performance.exclusive import GRANTED, SHARED, WANTED


class Turns:
    """What the runs share. The first in `queue` has the machine once nobody is `working`."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.working: set[Turn] = set()
        self.queue: list[Turn] = []


class Turn:
    """One run's part in that. With no `turns`, it never waits."""

    def __init__(self, turns: Turns | None, folder: Path) -> None:
        self._shared, self._turns, self._folder = turns is not None, turns or Turns(), folder
        self._began, self._waited = time.monotonic(), 0.0
        self._waiting_since: float | None = None
        self._over = False

    def seconds(self) -> float:
        """How long the run has taken, without the time that it spent waiting for others."""
        return (self._waiting_since or time.monotonic()) - self._began - self._waited

    def next_cell(self) -> None:
        """Give the machine up, and go on when nobody else wants it alone."""
        with self._turns.changed:
            self._leave()
            self._wait_for(lambda: not self._turns.queue)
            self._turns.working.add(self)

    @contextmanager
    def taken(self) -> Iterator[None]:
        if self._shared:
            (self._folder / SHARED).touch()
            threading.Thread(target=self._answer_requests, daemon=True).start()
        try:
            self.next_cell()
            yield
        finally:
            with self._turns.changed:
                self._over = True
                self._leave()

    def _answer_requests(self) -> None:
        turns = self._turns
        with turns.changed:
            while not self._over:
                turns.changed.wait(0.02)
                if self in turns.working and (self._folder / WANTED).exists():
                    turns.working.remove(self)
                    turns.queue.append(self)
                    turns.changed.notify_all()
                    self._wait_for(lambda: self not in turns.queue or self._is_next())
                    if self in turns.queue:
                        (self._folder / GRANTED).touch()

    def _is_next(self) -> bool:
        return self._turns.queue[0] is self and not self._turns.working

    def _wait_for(self, ready: Callable[[], bool]) -> None:
        since = self._waiting_since = time.monotonic()
        self._turns.changed.wait_for(ready)
        self._waited += time.monotonic() - since
        self._waiting_since = None

    def _leave(self) -> None:
        for name in (WANTED, GRANTED):
            (self._folder / name).unlink(missing_ok=True)
        self._turns.working.discard(self)
        self._turns.queue[:] = [turn for turn in self._turns.queue if turn is not self]
        self._turns.changed.notify_all()
