"""Call a function on one case, forward and backward, and keep all that it made and changed."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from helpers.checks.kernels.case import INCOMING, Case
from helpers.checks.kernels.guards import ZEROS, Fill, Guards
from helpers.checks.kernels.masked_loads import masked_loads_giving
from helpers.numerics.comparison import compare
from helpers.numerics.divergence.gradient_shares import differentiable
from helpers.numerics.nested import is_numeric, leaves
from helpers.numerics.tensors import as_dense

GRADIENT, AFTER = "the gradient of ", " after the call"
Function = Callable[..., Any]
Watch = Callable[[Mapping[str, Tensor]], AbstractContextManager[Any]]


class BackwardFailed(Exception):
    """The forward pass ran, and the backward pass raised the error that caused this one."""


@dataclass
class Result:
    """What one call did.

    Attributes:
        parts: Copies of the outputs, of each input after the forward pass, and of the gradients.
        outputs: The names of the outputs.
        tracked: Those of them that have a gradient.
        dtypes: Those of the outputs that are tensors, and not Python's or NumPy's numbers.
        overwritten: Each input or incoming gradient that changed, and in which pass.
        trespasses: Each write outside a tensor, in words.
        allocations: How many tensors it allocated between guard bands.
        holds_weights: Whether its outputs depend on a trainable tensor that is no argument.
    """

    parts: dict[str, Tensor] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    tracked: tuple[str, ...] = ()
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    overwritten: dict[str, str] = field(default_factory=dict)
    trespasses: list[str] = field(default_factory=list)
    allocations: int = 0
    holds_weights: bool = False


class Passes:
    """A function's forward pass on these very tensors, which can be followed by backward ones."""

    def __init__(self, function: Function, case: Case, tensors: Mapping[str, Tensor]) -> None:
        self.tensors, self._leaves = tensors, {}
        inputs = {name: tensors[name] for name in case.inputs}
        for name in case.trained:
            self._leaves[name], inputs[name] = differentiable(inputs[name].detach())
        returned = {
            f"the output{path}": value
            for _, path, value in leaves(function(*case.arguments(inputs)))
            if is_numeric(value)
        }
        self.dtypes = {name: x.dtype for name, x in returned.items() if isinstance(x, Tensor)}
        self.outputs = {
            name: value if name in self.dtypes else as_dense(value)
            for name, value in returned.items()
        }

    def holds_weights(self) -> bool:
        ours, seen = {id(leaf) for leaf in self._leaves.values()}, set()
        nodes: list[Any] = [values.grad_fn for values in self.outputs.values()]
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
        return any(id(node.variable) not in ours for node in seen if hasattr(node, "variable"))

    def backward(self, retain_graph: bool = False) -> dict[str, Tensor]:
        """The gradients that the function gives. Unlike `backward()`, it sets no `.grad`."""
        pulled = [
            (values, pull.to(values.dtype))
            for name, values in self.outputs.items()
            if (pull := self.tensors.get(INCOMING + name)) is not None
            and values.requires_grad
            and values.shape == pull.shape
        ]
        if not (pulled and self._leaves):
            return {}
        outputs, pulls = zip(*pulled, strict=True)
        inputs = list(self._leaves.values())
        try:
            found = torch.autograd.grad(outputs, inputs, pulls, retain_graph, allow_unused=True)
        except Exception as error:
            raise BackwardFailed(f"{said(error)}, in the backward pass") from error
        named = zip(self._leaves, found, strict=True)
        return {GRADIENT + name: values for name, values in named if values is not None}


def unwatched(placed: Mapping[str, Tensor]) -> AbstractContextManager[Any]:
    return nullcontext()


def call(function: Function, case: Case, fill: Fill = ZEROS, watch: Watch | None = None) -> Result:
    """One call on copies of the case's tensors, which always lie between guard bands.

    `watch` maps those copies to the context to run in. The default guards what the call allocates.
    """
    guards = Guards(fill)
    placed = guards.place(case.tensors)
    context = watch(placed) if watch else guards
    with context, masked_loads_giving(fill.masked):
        passes = Passes(function, case, placed)
    result = Result(copies(passes.outputs), tuple(passes.outputs), dtypes=passes.dtypes)
    result.tracked = tuple(name for name, values in passes.outputs.items() if values.requires_grad)
    result.holds_weights = passes.holds_weights()
    result.overwritten = dict.fromkeys(changed(placed, case.tensors), "forward")
    result.parts |= copies({name + AFTER: placed[name] for name in case.inputs})
    with context, masked_loads_giving(fill.masked):
        gradients = passes.backward()
    result.parts |= copies(gradients)
    for name in changed(placed, case.tensors):
        result.overwritten.setdefault(name, "backward")
    result.trespasses, result.allocations = guards.trespasses(), guards.allocations
    return result


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: as_dense(values).clone() for name, values in tensors.items()}


def changed(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> list[str]:
    return [
        name
        for name, values in before.items()
        if now[name].shape != values.shape or not compare(now[name], values).equal
    ]


def said(error: BaseException) -> str:
    """An exception in one line."""
    line = str(error).strip().partition("\n")[0][:160]
    own = isinstance(error, BackwardFailed)
    return line if own else f"{type(error).__name__}: {line}".removesuffix(": ")
