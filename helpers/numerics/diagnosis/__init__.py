"""`diagnose`: why a batched function gives the outputs that it does."""
