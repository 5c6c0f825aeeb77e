"""Execute notebooks, one at a time or side by side."""
