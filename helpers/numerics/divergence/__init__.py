"""`first_divergence`: the first module at which two runs of a model part ways."""

from helpers.numerics.divergence.coverage import Coverage, PartlyCompared
from helpers.numerics.divergence.outcome import Divergence
from helpers.numerics.divergence.search import MOST_STEPS, first_divergence

__all__ = ["MOST_STEPS", "Coverage", "Divergence", "PartlyCompared", "first_divergence"]
