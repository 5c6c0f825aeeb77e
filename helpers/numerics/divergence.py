"""Find the first module at which two runs of a model part ways."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from helpers.numerics.comparison import Comparison, compare, tensors_in
from helpers.numerics.report import Report
from helpers.numerics.tolerance import allowance, relative_error

Trace = dict[tuple[str, int], dict[str, Tensor]]  # (module, call) -> path in its result -> values

OWN_STEPS = 3  # what one module's rounding adds, in steps of the dtype
GROWTH = 4  # how much one module may magnify the error so far
MOST_STEPS = 32  # rounding never explains more than this


@dataclass(frozen=True, repr=False)
class Divergence(Report):
    """The result of `first_divergence`.

    Attributes:
        module: The module's name. The model itself is "".
        call: Which call of that module, counted from 0.
        output: Which part of its result, such as "[0]" or "['logits']"; "" for a bare tensor.
        difference: Model B's output against model A's. None if their shapes differ.
        agreed: The modules that finished earlier and agreed.
    """

    module: str
    call: int
    output: str
    difference: Comparison | None
    agreed: tuple[str, ...]

    def __str__(self) -> str:
        where = (self.module or "the model itself") + self.output
        where += f" (call {self.call + 1})" if self.call else ""
        earlier = ", ".join(("...", *self.agreed[-4:]) if len(self.agreed) > 4 else self.agreed)
        return (
            f"first divergence: {where}\n"
            f"{self.difference or 'the shapes differ; `select` can cut them to a common part'}\n"
            f"agreed before it: {earlier or 'nothing finished earlier'}"
        )


def first_divergence(
    model_a: nn.Module,
    model_b: nn.Module,
    *inputs: Any,
    inputs_b: Any = None,
    select: Callable[[Tensor], Tensor] | None = None,
    exact: bool = False,
    dtype: torch.dtype | None = None,
) -> Divergence | None:
    """The first module to finish with an output that differs between the models, or None.

    Modules are paired by name, and ordered as they finish in `model_a`. A module that only one
    model calls is passed over.

    Args:
        inputs: The arguments of both models.
        inputs_b: Other arguments for `model_b`: a tuple of them, or just one.
        select: Cuts each output tensor, of both models, to the part that is comparable.
        exact: Report any difference, even one that rounding explains.
        dtype: The precision computed in, if that is coarser than the outputs', as with TF32.
    """
    if inputs_b is None:
        inputs_b = inputs
    elif not isinstance(inputs_b, tuple | list):
        inputs_b = (inputs_b,)
    trace_a, trace_b = _trace(model_a, inputs, select), _trace(model_b, inputs_b, select)
    pairs = [
        (name, call, path, a, trace_b[name, call][path])
        for (name, call), outputs in trace_a.items()
        for path, a in outputs.items()
        if path in trace_b.get((name, call), {})
    ]
    if not pairs:
        raise ValueError("the models have no module in common that returns a tensor")
    agreed: list[str] = []
    coarsest, inherited = dtype or torch.float64, 0.0
    for name, call, path, a, b in pairs:
        before = tuple(other for other in dict.fromkeys(agreed) if other != name)
        if a.shape != b.shape:
            return Divergence(name, call, path, None, before)
        floats = [dtype for dtype in (a.dtype, b.dtype) if dtype.is_floating_point]
        coarsest = max(coarsest, *floats, coarsest, key=lambda dtype: torch.finfo(dtype).eps)
        difference = compare(b, a)
        if not difference.equal:
            error = relative_error(_rows(b), _rows(a))
            limit = allowance(coarsest, OWN_STEPS) + GROWTH * inherited
            if exact or not floats or error > min(limit, allowance(coarsest, MOST_STEPS)):
                return Divergence(name, call, path, difference, before)
            inherited = max(inherited, error)
        agreed.append(name)
    return None


def _trace(model: nn.Module, inputs: Any, select: Callable[[Tensor], Tensor] | None) -> Trace:
    """Every module's outputs, copied before a later step can change them in place."""
    trace: Trace = {}
    calls: Counter[str] = Counter()

    def keep(name: str, module: nn.Module, arguments: Any, result: Any) -> None:
        trace[name, calls[name]] = {
            path: (select(values) if select else values).detach().to("cpu", copy=True)
            for path, values in tensors_in(result)
        }
        calls[name] += 1

    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        model(*(value.clone() if isinstance(value, Tensor) else value for value in inputs))
    return trace


def _rows(values: Tensor) -> Tensor:
    return torch.atleast_2d(values).flatten(0, -2)
