"""Perturb values by a ULP, to measure how much a function magnifies rounding."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from helpers.numerics.modes import capturing

# The layers that carry activations. Other matmuls, such as RoPE's angles, keep a finer dtype.
LAYERS = (functional.embedding, functional.linear, torch.addmm)
MATMULS = (torch.matmul, torch.Tensor.matmul)  # these count where they do run in that dtype


def perturb(
    values: Float[Tensor, "*shape"],
    dtype: torch.dtype,
    seed: int,
    ulps: float = 1,
    evenly: bool = True,
) -> Float[Tensor, "*shape"]:
    """Return the values, each moved up or down at random by about `ulps` ULPs of `dtype`.

    Args:
        evenly: False draws each move's size too, so that equal values part.
    """
    eps = max(torch.finfo(dtype).eps, torch.finfo(values.dtype).eps)
    draw: dict[str, Any] = {"device": values.device}
    draw["generator"] = torch.Generator(values.device).manual_seed(seed)
    if evenly:
        signs = torch.randint(2, values.shape, dtype=torch.int8, **draw) * 2 - 1
    else:
        signs = torch.randn(values.shape, **draw)
    real = torch.float32 if values.itemsize < 4 else torch.float64
    wide = values.to(torch.complex128 if values.is_complex() else real)
    moved = wide * (1 + 0.75 * ulps * eps * signs.to(real))
    if not values.is_complex():  # or finfo.min would become minus infinity
        moved = moved.where(moved.abs() <= torch.finfo(values.dtype).max, wide)
    return moved.to(values.dtype)


class PerturbLayers(TorchFunctionMode):
    """A context in which each embedding and linear layer is off by about one ULP of `dtype`."""

    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        self.dtype, self.seed = dtype, seed << 20

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function not in LAYERS + MATMULS or not result.is_floating_point() or capturing():
            return result
        if function in MATMULS and result.dtype != self.dtype:
            return result
        self.seed += 1
        return perturb(result, self.dtype, self.seed)
