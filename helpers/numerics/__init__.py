"""Tools that tell rounding from a bug."""
