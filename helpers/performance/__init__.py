"""Time, memory and profiles, measured fairly."""
