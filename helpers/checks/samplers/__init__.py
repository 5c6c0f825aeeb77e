"""`check_sampler`: whether draws follow a distribution, by exact tests."""
