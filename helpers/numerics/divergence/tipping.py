"""Find the discrete choices that fell differently in two traces, and whether they nearly tied."""

from collections import defaultdict

import torch

from helpers.numerics.divergence.magnification import Decision
from helpers.numerics.divergence.trace_file import SavedRun
from helpers.numerics.divergence.tracing import Call
from helpers.numerics.ties import Choice, Ties


class Tipping:
    """Goes through A's choices in order, each against the one of its kind and turn in B.

    Attributes:
        reordered: Whether a near-tie has changed the order of some picks.
        ties: How many decisions picked something else, at the first choice where any did.
        at: The first call to finish after that choice. None if there has been no such near-tie.
        refused: How many fell the other way before then, by more than a near-tie.
        share: The largest share of one choice's decisions that have picked something else.
    """

    def __init__(self, a: SavedRun, b: SavedRun) -> None:
        self.reordered, self.ties, self.refused, self.share = False, 0, 0, 0.0
        self.at: Call | None = None
        self._order = {call: place for place, call in enumerate(a.made)}
        theirs = defaultdict(list)
        for decision in b.decisions:
            theirs[decision.choice.kind].append(decision.choice)
        self._waiting = [
            (ours, theirs[ours.choice.kind].pop(0))
            for ours in a.decisions
            if theirs[ours.choice.kind]
        ]

    def advance(self, call: Call, dtype: torch.dtype, level: float) -> None:
        """Judge the choices made before `call` finished. `level` is the rounding seen so far."""
        while self._waiting and self._order.get(self._waiting[0][0].before, 0) <= self._order[call]:
            self._judge(*self._waiting.pop(0), dtype, level)

    def _judge(self, ours: Decision, theirs: Choice, dtype: torch.dtype, level: float) -> None:
        if torch.equal(ours.choice.picked, theirs.picked):
            return
        noise = ours.noise[0] * torch.finfo(dtype).eps + ours.noise[1] * level
        moved = ours.choice._replace(scores=ours.choice.scores.double() + noise[:, None])
        ties = Ties(dtype)
        ties.add([ours.choice], [[moved]])
        followed = ties.follow(0, theirs)
        alike = ours.choice.picked.shape == followed.shape
        other = _other_picks(theirs, ours.choice.picked if alike and self.at else followed)
        if ties.refused and not self.at:
            self.refused += ties.refused
        elif not self.refused:
            self.reordered = True
            self.share = max(self.share, other / len(followed))
            if other and not self.at:
                self.ties, self.at = other, ours.before


def _other_picks(choice: Choice, picked: torch.Tensor) -> int:
    """The order of a top-k does not count. That of a sort is all there is."""
    options, picks = choice.kind
    ours, theirs = (x if picks == options else x.sort().values for x in (choice.picked, picked))
    return int((ours != theirs).any(1).sum())
