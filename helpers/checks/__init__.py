"""Whole verdicts, built from the tools in `numerics`."""
