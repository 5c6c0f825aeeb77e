"""Launch a Triton kernel again without looking it up again.

`kernel[grid](...)` examines every argument at every call, to find the compiled version that suits
them. For a kernel of some microseconds that takes the host longer than the work takes the GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# In bytes. Triton compiles one version for addresses that are multiples of it, and one for others.
ALIGNMENT = 16

Tensors = Tensor | tuple[Tensor, ...]


class Launcher:
    """A kernel with its grid and all of its arguments but the tensors, which must come first.

    Make it once for a shape, and keep it. `numbers` are the remaining arguments, constants too, and
    `options` are Triton's, such as `num_warps`. The kernel runs on the device of the first tensor.
    The others may also be tuples of tensors, or tensor descriptors.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *numbers: Any, **options: Any) -> None:
        self.kernel, self.grid = kernel, (*grid, 1, 1)[:3]
        self.numbers, self.options = numbers, options
        self.compiled: dict[Any, Callable[..., None]] = {}

    def __call__(self, first: Tensor, *others: Tensors) -> None:
        card = first.get_device()
        if card >= 0 and card != torch.cuda.current_device():
            with torch.cuda.device(card):
                return self(first, *others)
        key = card, _kinds((first, *others))
        if known := self.compiled.get(key):
            return known(first, *others, *self.numbers)
        found = self.kernel[self.grid](first, *others, *self.numbers, **self.options)
        if found is not None:  # the interpreter compiles nothing
            self.compiled[key] = found[self.grid]
        return None


def _kinds(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that Triton compiles into a kernel of what it knows about its tensors."""
    return tuple(
        [(t.dtype, t.data_ptr() % ALIGNMENT) if isinstance(t, Tensor) else _of(t) for t in tensors]
    )


def _of(other: Any) -> tuple[Any, ...]:
    """The same for a tuple of tensors, or a tensor descriptor."""
    return _kinds(other) if type(other) is tuple else (other.base.dtype, *other.block_shape)
