"""Experiments that tell whether rounding explains a difference, shared by the tools."""
