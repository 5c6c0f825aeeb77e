"""A small serving stack. Start at `server.py`."""
