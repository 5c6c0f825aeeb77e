"""Measure how much a model magnifies rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from helpers.numerics.rounding.watching import capturing
from helpers.numerics.tolerance import nudged

# The layers that carry activations. Other products, such as RoPE's angles, keep a finer dtype.
LAYERS = (functional.embedding, functional.linear, torch.addmm)
PRODUCTS = (torch.matmul, torch.Tensor.matmul)  # these count where they do run in that dtype


class Jitter(TorchFunctionMode):
    """A context in which each embedding and linear layer is off by about one step of `dtype`."""

    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        self.dtype, self.seed = dtype, seed << 20

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function not in LAYERS + PRODUCTS or not result.is_floating_point() or capturing():
            return result
        if function in PRODUCTS and result.dtype != self.dtype:
            return result
        self.seed += 1
        return nudged(result, self.dtype, self.seed)
