"""`first_divergence`: the first module at which two runs of a model part ways."""

from helpers.numerics.divergence.search import MOST_STEPS, Divergence, first_divergence

__all__ = ["MOST_STEPS", "Divergence", "first_divergence"]
