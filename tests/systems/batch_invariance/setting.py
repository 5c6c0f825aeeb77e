"""Where these tests run: on a GPU under `pytest --noconftest`, and otherwise in the interpreter."""

import os

import torch

from helpers import compare

GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = "cuda" if GPU else "cpu"


def values(*shape, dtype=torch.float32):
    """Return normal values that depend on the shape alone."""
    numbers = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=numbers).to(DEVICE, dtype)


def assert_bitwise(actual, expected):
    result = compare(actual, expected)
    assert result.same_bits, result
