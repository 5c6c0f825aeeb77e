"""A small serving stack, its trusted reference, and the challenge that is built on them."""
