"""Executed notebooks as files: their format, their data, and whether they are current."""
