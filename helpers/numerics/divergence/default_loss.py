"""The number that is differentiated when gradients are asked for and no loss is given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from helpers.numerics.model_run import Select
from helpers.numerics.nested import tensors_in


def random_sum(result: Any, select: Select | None, paths: Sequence[str] | None = None) -> Tensor:
    """A plain sum would hide faults: its gradient through a softmax, for one, is zero."""
    total, outputs = torch.zeros(()), dict(tensors_in(result))
    for seed, path in enumerate(outputs if paths is None else paths):
        if path in outputs and (values := outputs[path]).requires_grad:
            values = select(values) if select else values
            values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(seed))
            wide = values.float() if values.itemsize < 4 else values
            total = total + (wide * weights.bfloat16().to(wide)).sum()
    return total
