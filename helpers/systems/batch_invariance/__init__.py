"""Kernels whose result for a token is bitwise identical in any batch, in prefill or decode."""
