"""Raise IndexError for an index out of range, before a GPU kernel is launched with it.

On a GPU such an index is a device-side assert, after which the process cannot use CUDA at all.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from helpers.numerics.modes import EagerDispatchMode

# These take (tensor, dim, index, ...).
ALONG_ONE_DIM = {
    "gather",
    "index_add",
    "index_copy",
    "index_fill",
    "index_select",
    "scatter",
    "scatter_add",
    "scatter_reduce",
}


class OutOfRange(IndexError):
    """An operator was about to index past the end of a tensor."""


class IndexGuard(EagerDispatchMode):
    """A context that checks the indices of PyTorch's indexing operators on the host."""

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for index, size in _indices(name.removesuffix("_"), args):
            if index.numel() and (largest := int(index.max())) >= size:
                raise OutOfRange(f"index {largest} is out of range for size {size}, in {name}")
        return func(*args, **kwargs)


def _indices(name: str, args: Any) -> Iterator[tuple[Tensor, int]]:
    """Yield each index tensor of an operator, with the size of the dimension that it indexes."""
    if name == "embedding":
        yield args[1], len(args[0])
    elif name in ALONG_ONE_DIM and args[0].ndim:
        yield args[2], args[0].shape[args[1]]
    elif name in ("index", "index_put"):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, args[0].shape[dim]
            dim += index.ndim if is_mask else 1
