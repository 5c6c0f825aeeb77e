"""Slow, plain oracles that run in float64."""
