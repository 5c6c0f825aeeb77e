"""bfloat16 linear layers at float32's speed, for CPUs that have no bfloat16 instructions."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class WideProducts(TorchFunctionMode):
    """A context in which a CPU's bfloat16 `linear` is summed in float32 and rounded once.

    That is what PyTorch's own kernel does, in another order. Without AVX-512, on a long text, that
    kernel takes several times as long.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and not kwargs and args[0].is_cpu:
            tensors = [t for t in args if t is not None]
            if all(t.dtype == torch.bfloat16 for t in tensors):
                return function(*(t.float() for t in tensors)).bfloat16()
        return function(*args, **kwargs or {})
