"""What code a run's measurements rest on, and whether that code has changed since."""
