"""`diagnose`: why a batched function gives the outputs that it does."""

from helpers.numerics.diagnosis.experiments import diagnose
from helpers.numerics.diagnosis.verdict import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
