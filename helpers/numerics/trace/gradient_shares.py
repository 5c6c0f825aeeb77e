"""Read one call's share of an input's gradient, without adding anything to autograd's graph.

Autograd numbers its nodes as it makes them. A call's share is what the nodes that were made
during the call send to that input.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

Edge = tuple[Node, int]
Reader = tuple[Node, int]  # a node, and which of its inputs the tensor is


def next_number() -> int:
    """Return the number that autograd will give its next node."""
    return int(torch.autograd._get_sequence_nr())


def edge_of(values: Tensor) -> Edge:
    """Return where a tensor's gradient goes. A change in place gives the tensor a new edge."""
    edge = get_gradient_edge(values)
    return edge.node, edge.output_nr


def readers_below(loss: Tensor) -> dict[Edge, list[Reader]]:
    """Return, for each edge that the loss depends on, the nodes that send it a gradient."""
    readers: dict[Edge, list[Reader]] = defaultdict(list)
    waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        for slot, (below, number) in enumerate(node.next_functions):
            if below is not None:
                readers[below, number].append((node, slot))
                if below not in seen:
                    seen.add(below)
                    waiting.append(below)
    return readers


class Share:
    """Adds up what some readers send, and hands the sum to `receive` when the last has run.

    If `steers`, the readers' own gradients are dropped, and what `receive` returns goes on.
    """

    def __init__(
        self, readers: list[Reader], receive: Callable[[Tensor], Tensor], steers: bool
    ) -> None:
        self.left, self.receive, self.steers = len(readers), receive, steers
        self.total: Tensor | None = None
        self.hooks = [node.register_hook(partial(self._add, slot)) for node, slot in readers]

    def _add(self, slot: int, sent: tuple[Any, ...], received: Any) -> Any:
        self.left -= 1
        if (part := sent[slot]) is not None:
            later = part.clone() if self.left else part  # autograd may add to it in place
            self.total = later if self.total is None else self.total + part
        onward = None
        if not self.left and self.total is not None:
            onward, self.total = self.receive(self.total), None
        if not self.steers or part is None:
            return None
        return (
            *sent[:slot],
            torch.zeros_like(part) if onward is None else onward,
            *sent[slot + 1 :],
        )


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, leaf: Tensor, twins: list[Tensor]) -> Tensor:
        return twins[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def differentiable(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return a leaf, and `values` as its result, which unlike a leaf may be changed in place."""
    leaf = values.detach().requires_grad_()
    return leaf, _Attach.apply(leaf, [values])
