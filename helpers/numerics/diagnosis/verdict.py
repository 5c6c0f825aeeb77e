"""What `diagnose` returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from helpers.numerics.diagnosis.finding import MEANINGS, DiagnosisFinding
from helpers.numerics.report import CheckReport


@dataclass(frozen=True, repr=False)
class Diagnosis(CheckReport):
    """The result of `diagnose`, whose `evidence` has a `DiagnosisFinding` for each name."""

    evidence: Mapping[str, DiagnosisFinding]
    names = tuple(MEANINGS)
