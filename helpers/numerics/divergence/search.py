"""Find the first module at which two runs of a model part ways."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from helpers.numerics.comparison import Comparison, compare
from helpers.numerics.divergence.attribution import (
    GROWTH,
    OWN_STEPS,
    Isolated,
    Verdict,
    error_between,
)
from helpers.numerics.divergence.layer_errors import Layer, plot_layers
from helpers.numerics.divergence.tracing import Call, Run, Select, Trace
from helpers.numerics.nested import map_tensors, tensors_in
from helpers.numerics.report import Report
from helpers.numerics.tolerance import allowance

MOST_STEPS = 32  # the most that rounding explains without an experiment to vouch for it


@dataclass(frozen=True, repr=False)
class Divergence(Report):
    """The result of `first_divergence`.

    Attributes:
        module: The module's name. The model itself is "".
        call: Which call of that module, counted from 0.
        output: Which part of its result, such as "[0]" or "['logits']"; "" for a bare tensor.
            For a gradient, what it is the gradient of, such as "input[0]" or "weight".
        difference: Model B's output against model A's. None if their shapes differ.
        agreed: The modules that finished earlier and agreed.
        backward: Whether it is a gradient that differs.
        maker: The module whose own code made this error. That is `module`, unless its input was
            already wrong. None if the model's inputs differ, or the experiment could not run.
        layers: The error and the role of every call that both models made.
    """

    module: str
    call: int
    output: str
    difference: Comparison | None
    agreed: tuple[str, ...]
    backward: bool
    maker: str | None
    layers: tuple[Layer, ...]

    @property
    def makers(self) -> tuple[str, ...]:
        """Every module that makes an error of its own."""
        return tuple(dict.fromkeys(x.module for x in self.layers if x.role == "makes"))

    @property
    def inheritors(self) -> tuple[str, ...]:
        """The modules that are wrong only because of what they were given."""
        names = dict.fromkeys(x.module for x in self.layers if x.role == "inherits")
        makers = self.makers
        return tuple(name for name in names if name not in makers)

    def plot(self) -> Any:
        """A matplotlib figure of the error at each module."""
        return plot_layers(self.layers)

    def __str__(self) -> str:
        where = _name(self.module)
        where += f", in the gradient of {self.output}" if self.backward else self.output
        where += f" (call {self.call + 1})" if self.call else ""
        earlier = ", ".join(("...", *self.agreed[-4:]) if len(self.agreed) > 4 else self.agreed)
        lines = [
            f"first divergence: {where}",
            str(self.difference or "the shapes differ; `select` can cut them to a common part"),
            f"agreed before it: {earlier or 'nothing finished earlier'}",
        ]
        if self.layers[0].own_error is None:
            return "\n".join([*lines, "made by: not known, since the modules cannot be isolated"])
        source = "the inputs, which differ" if self.maker is None else _name(self.maker)
        if self.maker not in (None, self.module):
            source += ", in its own code between its submodules"
        lines.append(f"made by: {source}; {len(self.inheritors)} modules inherit an error")
        if others := [_name(name) for name in self.makers if name != self.maker]:
            more = f" and {len(others) - 4} more" if len(others) > 4 else ""
            lines.append(f"other makers: {', '.join(others[:4])}{more}")
        return "\n".join(lines)


class _Pair(NamedTuple):
    """One tensor of one call, in both models. `dtype` is the coarsest seen up to that call."""

    call: Call
    path: str
    error: float
    dtype: torch.dtype
    difference: Comparison | None
    floats: bool

    def beyond(self, steps: float) -> bool:
        return self.error > (allowance(self.dtype, steps) if self.floats else 0)

    @property
    def differs(self) -> bool:
        return self.difference is None or not self.difference.equal


def first_divergence(
    model_a: nn.Module,
    model_b: nn.Module,
    *inputs: Any,
    inputs_b: Any = None,
    select: Callable[[Tensor], Tensor] | None = None,
    exact: bool = False,
    dtype: torch.dtype | None = None,
    kwargs: Mapping[str, Any] | None = None,
    kwargs_b: Mapping[str, Any] | None = None,
    gradients: bool = False,
    loss: Callable[[Any], Tensor] | None = None,
) -> Divergence | None:
    """The first module to finish with an output that differs between the models, or None.

    Modules are paired by name, and ordered as they finish in `model_a`. A module that only one
    model calls is passed over. If anything differs, `model_b` runs up to twice more, to tell the
    modules that make an error from those that inherit it.

    Args:
        model_a: The model that you trust.
        model_b: The suspect. It may be the same model, with other inputs.
        *inputs: The arguments of both models. Tensors are copied, and converted if the models
            differ in dtype or device. Another object, such as a cache, goes as it is to the first
            run that uses it, and later runs get a copy that was made beforehand.
        inputs_b: Other arguments for `model_b`: a tuple of them, or just one.
        select: Cuts each output tensor, of both models, to the part that is comparable.
        exact: Report any difference, even one that rounding explains.
        dtype: The precision computed in, if that is coarser than the outputs', as with TF32.
        kwargs: Keyword arguments of both models, such as a tokenizer's result.
        kwargs_b: Keyword arguments for `model_b`, in place of `kwargs`.
        gradients: Compare the backward pass too, which comes after the whole forward pass.
        loss: Maps a model's result to the number to differentiate, and implies `gradients`.
            The default is a sum of the outputs with fixed random weights.
    """
    if not (isinstance(model_a, nn.Module) and isinstance(model_b, nn.Module)):
        raise TypeError("both models must be torch modules; wrap a plain function in one")
    if inputs_b is not None and not isinstance(inputs_b, tuple | list):
        inputs_b = (inputs_b,)
    loss = loss or (partial(_random_sum, select=select) if gradients else None)
    args_a, named_a = _fitted((inputs, dict(kwargs or {})), model_a, model_b)
    args_b, named_b = _fitted((inputs, dict(kwargs or {})), model_b, model_a)
    args_b = args_b if inputs_b is None else tuple(inputs_b)
    run_b = Run(model_b, args_b, named_b if kwargs_b is None else dict(kwargs_b), select, loss)
    run_a = Run(model_a, args_a, named_a, select, loss)
    spare, run_b = run_b.copied(), run_b.copied(only_from=run_a)
    trace_a = Trace(run_a)
    pairs = _pairs(trace_a, Trace(run_b), dtype or torch.float64)
    suspects = [pair.differs if exact else pair.beyond(OWN_STEPS) for pair in pairs]
    if not any(suspects):
        return None

    verdicts = None
    if all(pair.difference for pair in pairs):
        with suppress(Exception):  # a model may not survive having its outputs replaced
            dtypes = dict.fromkeys(trace_a.made, pairs[-1].dtype) | {p.call: p.dtype for p in pairs}
            isolated = Isolated(trace_a, spare, dtypes, exact)
            verdicts = [isolated.verdict(pair.call, pair.path) for pair in pairs]
    first = suspects.index(True) if exact else _first_fault(pairs, verdicts)
    return None if first is None else _report(pairs, suspects, verdicts, first)


def _pairs(a: Trace, b: Trace, coarsest: torch.dtype) -> list[_Pair]:
    pairs = []
    for call, outputs in a.made.items():
        for path, ours in outputs.items():
            if (theirs := b.made[call].get(path)) is None:
                continue
            floats = [x.dtype for x in (ours, theirs) if x.is_floating_point()]
            coarsest = max([coarsest, *floats], key=lambda dtype: torch.finfo(dtype).eps)
            difference = compare(theirs, ours) if ours.shape == theirs.shape else None
            error = 0.0 if difference and difference.equal else error_between(theirs, ours)
            pairs.append(_Pair(call, path, error, coarsest, difference, bool(floats)))
    if not pairs:
        raise ValueError("the models have no module in common that returns a tensor")
    return pairs


def _first_fault(pairs: list[_Pair], verdicts: list[Verdict] | None) -> int | None:
    """The first pair that rounding does not explain: by experiment, or else by a rule of thumb."""
    inherited = 0.0
    for index, pair in enumerate(pairs):
        if verdicts:  # a gross error out of nowhere counts even if it did not happen again
            faulty = verdicts[index].faulty or (not inherited and pair.beyond(MOST_STEPS))
        else:
            limit = allowance(pair.dtype, OWN_STEPS) + GROWTH * inherited
            faulty = pair.error > limit or pair.beyond(MOST_STEPS) or not pair.floats
        if faulty and pair.beyond(OWN_STEPS):
            return index
        inherited = max(inherited, pair.error)
    return None


def _report(
    pairs: list[_Pair], suspects: list[bool], verdicts: list[Verdict] | None, first: int
) -> Divergence:
    found, later = pairs[first], [i for i in range(first, len(pairs)) if suspects[i]]
    wrong = {pairs[i].call for i in later}
    maker = verdicts[first].maker if verdicts else found.call
    makers = {maker} | {verdicts[i].maker for i in later if verdicts and verdicts[i].faulty}
    places: dict[Call, list[int]] = {}
    for index, pair in enumerate(pairs):
        places.setdefault(pair.call, []).append(index)
    layers = tuple(
        Layer(
            *call,
            error=max(pairs[i].error for i in indices),
            own_error=max(verdicts[i].own_error for i in indices) if verdicts else None,
            role="makes" if call in makers else "inherits" if call in wrong else "agrees",
        )
        for call, indices in places.items()
    )
    module, number, backward = found.call
    before = dict.fromkeys(p.call.module for p in pairs[:first] if p.call.backward == backward)
    agreed = tuple(name for name in before if name != module)
    made_by = maker.module if maker and verdicts else None
    return Divergence(
        module, number, found.path, found.difference, agreed, backward, made_by, layers
    )


def _fitted(inputs: Any, model: nn.Module, other: nn.Module) -> Any:
    """The inputs, with those in the other model's dtype or on its device moved to this one's."""
    ours, theirs = (
        {(p.dtype, p.device) for p in one.parameters() if p.is_floating_point()}
        for one in (model, other)
    )
    if len(ours) != 1 or len(theirs) != 1:
        return inputs
    (dtype, device), (other_dtype, other_device) = ours.pop(), theirs.pop()

    def move(path: str, values: Tensor) -> Tensor:
        values = values.to(dtype) if values.dtype == other_dtype else values
        return values.to(device) if values.device == other_device else values

    return map_tensors(move, inputs)


def _random_sum(result: Any, select: Select | None) -> Any:
    """A plain sum would hide faults: its gradient through a softmax, for one, is zero."""
    total, generator = 0.0, torch.Generator().manual_seed(0)
    for _, values in tensors_in(result):
        if values.requires_grad:
            values = select(values) if select else values
            weights = torch.randn(values.shape, generator=generator).bfloat16()
            total = total + (values * weights.to(values)).sum()  # type: ignore[assignment]
    return total


def _name(module: str) -> str:
    return module or "the model itself"
