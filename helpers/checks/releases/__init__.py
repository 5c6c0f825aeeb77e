"""Run code under other releases of a package, and find the one that changed its result."""
