"""A model with its arguments, which can be run again from the same start."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from helpers.numerics.nested import map_tensors
from helpers.numerics.snapshot import Snapshot
from helpers.numerics.tensors import same_layout

Select = Callable[[Tensor], Tensor]


class Run(NamedTuple):
    """A model with its arguments. With a `loss`, the run goes backward too.

    Attributes:
        start: The state that a repeated run starts from. A first run has none.
        opened: Whether compiled parts run eagerly, so that their submodules can be watched.
        constants: The paths of float inputs that get no gradient.
    """

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    select: Select | None
    loss: Callable[[Any], Tensor] | None
    start: Snapshot | None = None
    opened: bool = False
    constants: frozenset[str] = frozenset()

    def copied(self, only_from: "Run | None" = None) -> "Run":
        """The run with copies of its arguments, or only of those that it shares with another.

        A model changes some of the objects that it is given: it adds to a cache, for one.
        """
        shared = only_from and {*map(id, only_from.args), *map(id, only_from.kwargs.values())}

        def twin(argument: Any) -> Any:
            if not isinstance(argument, Tensor) and (shared is None or id(argument) in shared):
                with suppress(Exception):  # not everything can be copied
                    return copy.deepcopy(map_tensors(_detached, argument))
            return argument

        kwargs = {name: twin(value) for name, value in self.kwargs.items()}
        return self._replace(args=tuple(map(twin, self.args)), kwargs=kwargs)

    def repeatable(self) -> "Run":
        """This run as it stands now, to be repeated after it has been made."""
        if self.start:
            return self
        twin = self.copied()
        given = {id(value) for value in (*self.args, *self.kwargs.values())}
        uncopied = [value for value in (*twin.args, *twin.kwargs.values()) if id(value) in given]
        return twin._replace(
            start=Snapshot(self.model, *(x for x in uncopied if not isinstance(x, Tensor)))
        )

    @contextmanager
    def from_start(self) -> Iterator["Run"]:
        """A repeated run leaves no mark on the model. No run moves the random state."""
        now = self.start and self.start.retake()
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        try:
            if self.start:
                self.start.restore()
            with torch.random.fork_rng(devices), torch.set_grad_enabled(self.loss is not None):
                yield self.copied() if self.start else self
        finally:
            if now:
                now.restore()

    def inputs(self) -> tuple[Any, Any]:
        """The arguments, with copies of the tensors that share memory and strides as they do."""
        storages: dict[Any, Tensor] = {}
        twin = cache(partial(same_layout, storages=storages))
        return map_tensors(lambda path, values: twin(values), (self.args, self.kwargs))


def fitted(inputs: Any, model: nn.Module, other: nn.Module) -> Any:
    """The inputs, with those in the other model's dtype or on its device moved to this one's."""
    ours, theirs = (
        {(p.dtype, p.device) for p in one.parameters() if p.is_floating_point()}
        for one in (model, other)
    )
    if len(ours) != 1 or len(theirs) != 1:
        return inputs
    (dtype, device), (other_dtype, other_device) = ours.pop(), theirs.pop()
    storages: dict[Any, Tensor] = {}

    @cache  # one tensor that is passed twice stays one
    def move(values: Tensor) -> Tensor:
        to_dtype = dtype if values.dtype == other_dtype else values.dtype
        to_device = device if values.device == other_device else values.device
        if (to_dtype, to_device) == (values.dtype, values.device):
            return values
        moved = same_layout(values, to_dtype, to_device, storages)
        return moved.requires_grad_(values.requires_grad)

    return map_tensors(lambda path, values: move(values), inputs)


def _detached(path: str, values: Tensor) -> Tensor:
    return values.detach().requires_grad_(values.requires_grad)
