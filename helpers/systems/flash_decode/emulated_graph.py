"""An emulation of CUDA graph capture and replay, for a CPU.

Like a real graph, it keeps the operations, their tensors and their Python arguments, and none of
the Python between them. Unlike one, it is no faster, and it also computes while it captures.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

T = TypeVar("T")


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tape: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            raise RuntimeError(f"{op} reads a tensor's values on the host, which a capture forbids")
        result = op(*args, **kwargs or {})
        if not op.is_view:  # a view shares its base's memory, so it needs no replay
            self.tape.append((op, args, kwargs or {}, result))
        return result


def emulated_graph(call: Callable[[], T]) -> Callable[[], T]:
    """Record `call`, and return a function that replays it into the same tensors."""
    with torch.no_grad(), _Recorder() as recorder:
        result = call()

    @torch.no_grad()
    def replay() -> T:
        for op, args, kwargs, old in recorder.tape:
            for target, new in zip(tree_leaves(old), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor) and target is not new:
                    target.copy_(new)
        return result

    return replay
