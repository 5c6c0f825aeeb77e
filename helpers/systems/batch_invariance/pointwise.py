"""Run a pointwise operator so that an element's place in the tensor does not matter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def pointwise(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return the operator's result, from its scalar loop if it runs on a CPU.

    PyTorch's CPU kernels take most of a tensor in SIMD vectors, and the remainder one by one. The
    two round `silu`, `pow` and others differently. Strided inputs all take the scalar loop.
    """
    if any(isinstance(x, Tensor) and not x.is_cpu for x in args):
        return operator(*args, **kwargs)
    strided = [_with_gaps(x) if _can_be_vectorized(x) else x for x in args]
    result = operator(*strided, **kwargs)
    if args and result is strided[0] and result is not args[0]:  # it worked in place
        return args[0].copy_(result)
    return result


def _can_be_vectorized(x: Any) -> bool:
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested:
        return False
    return x.numel() > 1 and (x.is_floating_point() or x.is_complex())


def _with_gaps(x: Tensor) -> Tensor:
    strides = [2 * stride for stride in torch.empty_like(x).stride()]
    return x.new_empty_strided(x.shape, strides).copy_(x)
