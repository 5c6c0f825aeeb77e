"""Run each path on each sample, and keep what was found, what passed and what was refused."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch

from helpers.checks.models import paths
from helpers.checks.models.catalogue import (
    ATTENTION,
    CRASH,
    NON_FINITE,
    PATHS,
    UNDER_EACH_ATTENTION,
)
from helpers.checks.models.lengths import Sample
from helpers.checks.models.locating import first_wrong_module, module_that_raised
from helpers.checks.models.model_report import Disagreement
from helpers.checks.models.paths import Logits
from helpers.checks.models.refusals import is_refusal
from helpers.checks.models.routes import LEFT_PADDED, PACKED, Candidate, Route
from helpers.checks.models.scripts import script_for
from helpers.checks.models.trials import Mismatch, Referee
from helpers.numerics.nonfinite import first_nonfinite
from helpers.numerics.tensors import first_bad_row
from helpers.numerics.tolerance import BLIND
from helpers.runtime.text import in_short

LONGEST_SEALED = 140  # tokens; the test for equal bits needs another run
PLAIN = "one plain forward pass"
UNLOCATED = "it was not looked for"

Pair = tuple[Route, Route]


class Examination:
    """The experiments on one model.

    Args:
        build: Code that makes the model, for the scripts.
        locate: Whether to shrink each finding, and to look for its first bad module.
        keep_weights: Whether each path is watched once for changes to the weights.

    Attributes:
        evidence: What was found, by path.
        reasons: Why a path, or a part of it, was not compared.
        passed: The paths that agreed.
        attentions: The implementations that agreed with eager.
    """

    def __init__(
        self,
        candidate: Candidate,
        samples: list[Sample],
        dtype: torch.dtype,
        build: str,
        *,
        locate: bool,
        keep_weights: bool,
    ) -> None:
        self.candidate, self.samples, self.build = candidate, samples, build
        self.locate, self.keep_weights = locate, keep_weights
        self.referee = Referee(dtype)
        self.evidence: dict[str, Disagreement] = {}
        self.reasons: dict[str, str] = {}
        self.passed: dict[str, None] = {}
        self.attentions: list[str] = []
        self._refused_length: str | None = None
        self._plain: dict[tuple[Callable[..., Logits], int], Logits] = {}

    def full_passes(self) -> None:
        """Keep the samples whose plain logits are finite, since all is compared with those."""
        self.samples = [sample for sample in self.samples if self._plain_pass_works(sample)]

    def _plain_pass_works(self, sample: Sample) -> bool:
        route = Route(self.candidate, paths.alone, sample)
        try:
            token = first_bad_row(self._expected(route))
        except Exception as error:
            if not is_refusal(error):
                self._crashed(CRASH, PLAIN, route, error)
            elif not self._refused_length:
                self._refused_length = f"at {len(sample.ids):,} tokens, {reason_for(error)}"
            return False
        if token is not None:
            self._not_finite(route, token)
        return token is None

    def path(self, name: str) -> None:
        path, candidate = PATHS[name], self.candidate
        if path.run in PACKED and not candidate.positions:
            self.reasons[name] = "it takes no position_ids, so it cannot be told of a boundary"
            return
        # Some models count their positions from 2, unless they are given them.
        given_positions = candidate.positions and path.run in (*LEFT_PADDED, *PACKED)
        plain = paths.numbered if given_positions else paths.alone
        samples = [sample.with_few_steps() if path.stepwise else sample for sample in self.samples]
        pairs = [(Route(candidate, path.run, s), Route(candidate, plain, s)) for s in samples]
        self._hold(name, path.does, pairs, path.sealed)

    def attention(self, first: str, other: str) -> None:
        """Hold one implementation against another, on each path that the first can run."""
        routes = [
            Route(self.candidate, path, sample, first)
            for path in UNDER_EACH_ATTENTION
            for sample in self.samples
        ]
        pairs = [(route._replace(attention=other), route) for route in routes]
        if self._hold(ATTENTION, f"{other} attention against {first}", pairs, False):
            self.attentions.append(other)

    def _hold(self, name: str, does: str, pairs: list[Pair], sealed: bool) -> bool:
        """Return whether the path passed. Stop at the first pair that disagrees or crashes."""
        if self.keep_weights and pairs:
            with (
                suppress(Exception),
                self.candidate.snapshot.copying_on_write(),
            ):  # an error comes again below
                pairs[0][0]()
        agreed = False
        for actual, expected in pairs:
            running = expected
            try:
                wanted = self._expected(expected)
                running = actual
                found = self.referee.compare(actual, got := actual(), expected, wanted)
                if not found and sealed and len(wanted) <= LONGEST_SEALED:
                    found = self.referee.leak(actual, got, self._others(actual.sample))
            except Exception as error:
                if not is_refusal(error):
                    self._crashed(name, does, running, error)
                    return False
                # A call that eager attention refuses too says nothing of the other implementation.
                if not (name == ATTENTION and running is expected and agreed):
                    where = f"with {running.attention}, " * (name == ATTENTION)
                    where += f"at {len(running.sample.ids):,} tokens, " * agreed
                    self.reasons.setdefault(name, where + reason_for(error))
                continue
            if found:
                self._found(name, does, found)
                return False
            if self.referee.loosest >= BLIND:
                self.reasons[name] = f"in {self.referee.dtype}, rounding could hide any error"
            else:
                agreed = True
        if self._refused_length:
            self.reasons.setdefault(name, self._refused_length)
        if agreed:
            self.passed[name] = None
        return agreed

    def _expected(self, route: Route) -> Logits:
        if route.attention:
            return route()
        key = route.path, id(route.sample.other)  # a sample keeps this when it is cut elsewhere
        if key not in self._plain:
            self._plain[key] = route()
        return self._plain[key]

    def _others(self, sample: Sample) -> paths.Ids:
        """Ordinary tokens, of which none is the one that `other` has in its place."""
        pool = torch.cat([s.ids for s in self.samples]).unique()
        return pool[(torch.searchsorted(pool, sample.other, right=True) + 1) % len(pool)]

    def _found(self, name: str, does: str, found: Mismatch) -> None:
        module = UNLOCATED
        if self.locate:
            found, module = self.referee.smallest(found), "it could not be watched"
            with suppress(Exception):
                module = first_wrong_module(found, self.referee.dtype)
        script = script_for(self.build, found.actual, found.expected, found.allowed)
        length = len(found.actual.sample.ids)
        self._keep(
            Disagreement(name, does, length, found.token, module, found.error, found.text, script)
        )

    def _crashed(self, name: str, does: str, route: Route, error: Exception) -> None:
        seen = reason_for(error)
        module = module_that_raised(error, self.candidate.inner)
        script, length = script_for(self.build, route, None), len(route.sample.ids)
        self._keep(Disagreement(name, does, length, 0, module, math.inf, seen, script))

    def _not_finite(self, route: Route, token: int) -> None:
        ids, inner = route.sample.ids, self.candidate.inner
        origin = None
        with suppress(Exception):
            origin = first_nonfinite(inner, kwargs={"input_ids": ids[None], "use_cache": False})
        module = origin.module or "the model itself" if origin else "it could not be watched"
        seen = f"NaN or infinity, from {origin.operation}" if origin else "NaN or infinity"
        script, does = script_for(self.build, route, None), PLAIN
        self._keep(Disagreement(NON_FINITE, does, len(ids), token, module, math.inf, seen, script))

    def _keep(self, found: Disagreement) -> None:
        self.evidence.setdefault(found.name, found)
        self.passed.pop(found.name, None)
        self.reasons.pop(found.name, None)


def reason_for(error: Exception) -> str:
    return f"it raises {in_short(error)}"
