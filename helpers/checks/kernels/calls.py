"""Call a function on one case, forward and backward, and tell its refusals from its crashes."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from helpers.checks.kernels.case import OUTPUT, Case, grad_output_name
from helpers.checks.kernels.guards import ZEROS, Fill, Guards
from helpers.checks.kernels.triton_hooks import filling_masked_loads
from helpers.numerics.comparison import compare
from helpers.numerics.nested import is_numeric, leaves
from helpers.numerics.tensors import as_dense
from helpers.numerics.trace.gradient_shares import differentiable
from helpers.runtime.errors import raise_site
from helpers.runtime.text import in_short

GRADIENT, AFTER = "the gradient of ", " after the call"  # these go around an input's name
Function = Callable[..., Any]
Context = Callable[[Mapping[str, Tensor]], AbstractContextManager[Any]]  # from a call's tensors

WRAPPERS = ("BackwardFailed", "InterpreterError", "CompilationError")
ACCIDENTS = (LookupError, ArithmeticError, AttributeError, NameError, MemoryError, RecursionError)
BAD_ACCESS = re.compile(r"CUDA error(?!.*NOT_SUPPORTED)|misaligned address|out of bounds", re.I)

# Compiled code raises RuntimeError for a check and for an accident alike, so its words decide.
UNSUPPORTED = r"support|not implemented|no available kernel|invalid backend"
BAD_LAYOUT = UNSUPPORTED + r"|contiguous|stride|storage_offset|align|layout|(row|column).major"
NO_SECOND_BACKWARD = UNSUPPORTED + r"|inplace|second time|retain_graph"


class BackwardFailed(Exception):
    """The forward pass ran, and the backward pass raised the error that caused this one."""


@dataclass
class Result:
    """What one call did.

    Attributes:
        parts: Copies of the outputs, of each input after the forward pass, and of the gradients.
        outputs: The names of the outputs.
        differentiable: Those of them that require a gradient.
        dtypes: Those of the outputs that are tensors, and not Python's or NumPy's numbers.
        overwritten: Each input or `grad_output` that changed, and in which pass.
        out_of_bounds_writes: Each one, in words.
        allocations: How many tensors it allocated between guard bands.
        holds_weights: Whether its outputs depend on a trainable tensor that is no argument.
    """

    parts: dict[str, Tensor] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    differentiable: tuple[str, ...] = ()
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    overwritten: dict[str, str] = field(default_factory=dict)
    out_of_bounds_writes: list[str] = field(default_factory=list)
    allocations: int = 0
    holds_weights: bool = False


class ForwardPass:
    """A function's forward pass on these very tensors, which backward passes can follow."""

    def __init__(self, function: Function, case: Case, tensors: Mapping[str, Tensor]) -> None:
        self.tensors, self._leaves = tensors, {}
        inputs = {name: tensors[name] for name in case.inputs}
        for name in case.trained:
            self._leaves[name], inputs[name] = differentiable(inputs[name].detach())
        self.outputs: dict[str, Tensor] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        for _, name, value in leaves(function(*case.arguments(inputs)), path=OUTPUT):
            if isinstance(value, Tensor):
                self.outputs[name], self.dtypes[name] = value, value.dtype
            elif is_numeric(value):
                self.outputs[name] = as_dense(value)

    def holds_weights(self) -> bool:
        """Return whether an output depends on a trainable tensor that is no argument."""
        inputs, seen = {id(leaf) for leaf in self._leaves.values()}, set()
        nodes: list[Any] = [values.grad_fn for values in self.outputs.values()]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
        return any(id(node.variable) not in inputs for node in seen if hasattr(node, "variable"))

    def backward(self, retain_graph: bool = False) -> dict[str, Tensor]:
        """Return the gradient of each input that gets one, and leave `.grad` alone."""
        outputs, grad_outputs = [], []
        for name, output in self.outputs.items():
            grad_output = self.tensors.get(grad_output_name(name))
            if grad_output is None or grad_output.shape != output.shape or not output.requires_grad:
                continue
            outputs.append(output)
            grad_outputs.append(grad_output.to(output.dtype))
        if not (outputs and self._leaves):
            return {}
        inputs = list(self._leaves.values())
        try:
            gradients = torch.autograd.grad(
                outputs, inputs, grad_outputs, retain_graph, allow_unused=True
            )
        except Exception as error:
            raise BackwardFailed(f"{in_short(error)}, in the backward pass") from error
        named = zip(self._leaves, gradients, strict=True)
        return {GRADIENT + name: gradient for name, gradient in named if gradient is not None}


def call(
    function: Function, case: Case, fill: Fill = ZEROS, context: Context | None = None
) -> Result:
    """Run both passes on copies of the case's tensors, which lie between guard bands.

    Args:
        context: Maps those copies to the context to run in. The default puts guard bands around
            what the call allocates, too.
    """
    guards = Guards(fill)
    placed = guards.place(case.tensors)
    mode = context(placed) if context else guards
    with mode, filling_masked_loads(fill.masked):
        forward = ForwardPass(function, case, placed)
    result = Result(
        parts=copies(forward.outputs | {name + AFTER: placed[name] for name in case.inputs}),
        outputs=tuple(forward.outputs),
        differentiable=tuple(name for name, x in forward.outputs.items() if x.requires_grad),
        dtypes=forward.dtypes,
        overwritten=dict.fromkeys(changed(placed, case.tensors), "forward"),
        holds_weights=forward.holds_weights(),
    )
    with mode, filling_masked_loads(fill.masked):
        gradients = forward.backward()
    result.parts |= copies(gradients)
    for name in changed(placed, case.tensors):
        result.overwritten.setdefault(name, "backward")
    result.out_of_bounds_writes = guards.out_of_bounds_writes()
    result.allocations = guards.allocations
    return result


def unguarded(placed: Mapping[str, Tensor]) -> AbstractContextManager[Any]:
    """Return the `Context` in which a call allocates as it usually does."""
    return nullcontext()


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return dense, detached copies."""
    return {name: as_dense(values).clone() for name, values in tensors.items()}


def changed(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors whose shapes or values have changed."""
    return [
        name
        for name, values in before.items()
        if now[name].shape != values.shape or not compare(now[name], values).equal
    ]


def describe_error(error: BaseException) -> str:
    """Return a call's error in one line, which says if the backward pass raised it."""
    return str(error) if isinstance(error, BackwardFailed) else in_short(error)


def unwrap(error: BaseException) -> BaseException:
    """Return the error that Triton or `BackwardFailed` wrapped, or else the error itself."""
    while type(error).__name__ in WRAPPERS and error.__cause__:
        error = error.__cause__
    return error


def is_refusal(error: BaseException, words: str = UNSUPPORTED) -> bool:
    """Return whether an `assert` or a `raise` refused the call, or compiled code with `words`."""
    error = unwrap(error)
    if isinstance(error, ACCIDENTS) or type(error).__name__ in WRAPPERS:
        return False
    if isinstance(error, RuntimeError) and BAD_ACCESS.search(str(error)):
        return False
    if isinstance(error, NotImplementedError) or raise_site(error).deliberate:
        return True
    return isinstance(error, RuntimeError | ValueError) and bool(re.search(words, str(error), re.I))
