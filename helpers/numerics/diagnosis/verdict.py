"""What `diagnose` returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from helpers.numerics.diagnosis.finding import MEANINGS, Finding
from helpers.numerics.report import Verdict


@dataclass(frozen=True, repr=False)
class Diagnosis(Verdict):
    """The result of `diagnose`: a `Verdict` whose `evidence` has a `Finding` for each name."""

    evidence: Mapping[str, Finding]
    names = tuple(MEANINGS)
