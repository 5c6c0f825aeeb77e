"""`diagnose`: why a batched function gives the outputs that it does."""

from helpers.numerics.diagnosis.experiments import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
