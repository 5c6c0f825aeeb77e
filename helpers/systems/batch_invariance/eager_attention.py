"""Recognize attention written as a softmax and a matmul.

Each of the two is batch-invariant. But the matmul then reduces over keys, and padding or a packed
neighbour moves the keys within its reduction order.
"""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch._ops import OpOverload

from helpers.systems.batch_invariance.operators import aten, name_of

SOURCES = {"aten::_softmax", "aten::exp"}  # the second, for a softmax that is written out


class SoftmaxTracker:
    """Remembers which storages hold a softmax, through casts, copies and masking."""

    def __init__(self) -> None:
        self.softmaxes: WeakSet[torch.UntypedStorage] = WeakSet()
        self.weights: WeakSet[torch.UntypedStorage] = WeakSet()

    def follow(self, operator: OpOverload, inputs: list[Tensor], result: Any) -> None:
        """Take note of a call that is not a matmul."""
        if not isinstance(result, Tensor) or result.layout != torch.strided:
            return
        carry = (_holds(self.softmaxes, x) and x.numel() == result.numel() for x in inputs)
        if name_of(operator) in SOURCES or (self.softmaxes and any(carry)):
            self.softmaxes.add(result.untyped_storage())
        elif (operator.is_view or operator is aten._to_copy.default) and self._is_weight(inputs[0]):
            self.weights.add(result.untyped_storage())

    def check(self, left: Tensor, right: Tensor) -> None:
        """Refuse a matmul of a softmax with anything but a layer's weight."""
        has_softmax = _holds(self.softmaxes, left) or _holds(self.softmaxes, right)
        if has_softmax and not (self._is_weight(left) or self._is_weight(right)):
            raise NotImplementedError(
                "attention written as a softmax and a matmul is not batch-invariant; call "
                "scaled_dot_product_attention, or load the model with attn_implementation='sdpa'"
            )

    def _is_weight(self, x: Tensor) -> bool:
        return isinstance(x, torch.nn.Parameter) or _holds(self.weights, x)


def _holds(storages: WeakSet[torch.UntypedStorage], x: Tensor) -> bool:
    return x.layout == torch.strided and x.untyped_storage() in storages
