"""Kernels that give a token the same bits in any batch, and in decoding as in prefill."""
