"""Readers for model checkpoints."""
