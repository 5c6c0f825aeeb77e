"""A callable with its arguments, which can be run again and again from one state."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from helpers.numerics.nested import leaves, map_tensors, tensors_in
from helpers.numerics.snapshot import Snapshot
from helpers.numerics.tensors import flatten, random_grad_like, same_layout

GRADIENT = "gradient of "  # begins the path of a gradient among a run's results


@dataclass(frozen=True)
class Program:
    """The thing under test: a module or any function, with its arguments.

    Attributes:
        loss: Maps the result to the number that is differentiated.
        start: The state that each run starts from. Without one, a run is the user's own call, and
            keeps its effects.
    """

    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    loss: Callable[[Any], Tensor] | None = None
    start: Snapshot | None = None

    def __call__(self) -> Any:
        """Call the function on the arguments, as they are."""
        return self.fn(*self.args, **self.kwargs)

    def run(
        self, *modes: AbstractContextManager[Any], gradients: bool = False
    ) -> dict[str, Tensor]:
        """Run from the start inside these contexts, and return copies of all results by path.

        With `gradients` or a `loss`, the paths that begin with `GRADIENT` follow the outputs.
        """
        backward = gradients or self.loss is not None
        with self.from_start() as fresh, torch.set_grad_enabled(backward):
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                result = fresh()
                found = (
                    fresh.gradients(self.loss(result) if self.loss else result) if backward else {}
                )
            # Copied before the state is put back, since a result may be a buffer or a cache.
            return {path: values.clone() for path, values in (flatten(result) | found).items()}

    def gradients(self, result: Any) -> dict[str, Tensor]:
        """Return the gradient of each parameter and input that gets one, and leave `.grad` alone.

        `result` is the loss if there is one. Otherwise each output gets a seeded `grad_output`.
        """
        values = [leaf.value for leaf in leaves(result)]
        outputs = [x for x in values if isinstance(x, Tensor) and x.requires_grad]
        named = dict(self.fn.named_parameters()) if isinstance(self.fn, nn.Module) else {}
        sources = {name: x for name, x in (named | self.input_tensors()).items() if x.requires_grad}
        if not (outputs and sources):
            return {}
        grad_outputs = [self._grad_output(output, seed) for seed, output in enumerate(outputs)]
        found = torch.autograd.grad(outputs, [*sources.values()], grad_outputs, allow_unused=True)
        pairs = zip(sources, found, strict=True)
        return {GRADIENT + name: gradient for name, gradient in pairs if gradient is not None}

    def input_tensors(self) -> dict[str, Tensor]:
        """Return the tensors among the arguments, by paths such as "input[0]"."""
        return dict([*tensors_in(self.args, "input"), *tensors_in(self.kwargs, "input")])

    def repeatable(self) -> Self:
        """Return this program as it stands now, to be run again after it has changed its state."""
        if self.start:
            return self
        twin = self.copied()
        originals = {id(value) for value in self._arguments()}
        uncopied = [value for value in twin._arguments() if id(value) in originals]
        owner = getattr(self.fn, "__self__", self.fn)  # of a bound method, such as `generate`
        return replace(twin, start=Snapshot(owner, *uncopied))

    @contextmanager
    def from_start(self) -> Iterator[Self]:
        """Go back to the start, and yield the program with fresh arguments. Undo it all after."""
        if self.start is None:
            yield self
            return
        now = self.start.retake()
        self.start.restore()
        try:
            yield self.copied()
        finally:
            now.restore()

    def copied(self) -> Self:
        """Return the program with its own arguments, which a run may change: a cache grows.

        Tensors keep their strides, `requires_grad`, and the memory that they share. An object that
        cannot be copied stays as it is.
        """
        tensor_copy = cache(partial(_copy_tensor, storages={}))
        args = tuple(_copy(value, tensor_copy) for value in self.args)
        kwargs = {name: _copy(value, tensor_copy) for name, value in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)

    def _arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def _grad_output(self, output: Tensor, seed: int) -> Tensor:
        if self.loss:
            return torch.ones_like(output)
        return random_grad_like(output, seed) / max(1, output.numel())  # as a mean's would be


def _copy_tensor(values: Tensor, storages: dict[Any, Tensor]) -> Tensor:
    twin = same_layout(values, storages=storages).requires_grad_(values.requires_grad)
    return twin if values.is_leaf else twin.clone()  # only a leaf refuses a change in place


def _copy(argument: Any, tensor_copy: Callable[[Tensor], Tensor]) -> Any:
    known = {id(values): tensor_copy(values) for _, values in tensors_in(argument)}
    try:
        return copy.deepcopy(argument, known)
    except (TypeError, RuntimeError, copy.Error):  # it holds a lock, or a tensor with a graph
        return map_tensors(lambda _, values: tensor_copy(values), argument)
