"""One tuple of a kernel's arguments, with the gradients that come in for its outputs."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from helpers.numerics.nested import map_tensors, tensors_in
from helpers.numerics.tensors import dtype_name, is_inexact, is_plain, overwrite, same_layout

INCOMING = "the gradient coming into "


@dataclass(frozen=True)
class Case:
    """Each tensor has a name, by which an experiment can swap it for another.

    Attributes:
        number: Its place among the cases, from 0.
        given: The arguments as the caller gave them, by name.
        inputs: The tensors in them. One that is passed twice has one name.
        trained: The names of the inputs that require a gradient.
        incoming: The gradient for each output that has one, named `INCOMING` and the output's name.
    """

    number: int
    given: dict[str, Any]
    inputs: dict[str, Tensor]
    trained: tuple[str, ...]
    incoming: dict[str, Tensor] = field(default_factory=dict)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.inputs | self.incoming

    @property
    def size(self) -> int:
        return sum(values.numel() for values in self.inputs.values())

    @property
    def on_gpu(self) -> bool:
        return any(values.is_cuda for values in self.inputs.values())

    def changed(self, tensors: Mapping[str, Tensor]) -> "Case":
        """The case with these tensors in place of those of the same names."""
        inputs, incoming = (
            {name: tensors.get(name, values) for name, values in side.items()}
            for side in (self.inputs, self.incoming)
        )
        return replace(self, inputs=inputs, incoming=incoming)

    def scaled(self) -> "Case":
        """Other values of the same signs and order, with zeros where there were zeros."""
        return self._with_floats(lambda values: values * 0.75)

    def rolled(self) -> "Case":
        """Other values, in which each row is one of those that were given."""
        return self._with_floats(lambda values: values.roll(1, 0) if values.ndim else values)

    def _with_floats(self, change: Callable[[Tensor], Tensor]) -> "Case":
        """The copies have the same layout, and share memory as the inputs do."""
        storages: dict[Any, Tensor] = {}
        copies = {name: same_layout(x, storages=storages) for name, x in self.inputs.items()}
        for name, values in self.inputs.items():
            if is_plain(values) and is_inexact(values.dtype):
                wide = values.float() if values.itemsize == 1 else values
                overwrite(copies[name], change(wide).to(values.dtype))
        return self.changed(copies)

    def arguments(self, inputs: Mapping[str, Tensor]) -> tuple[Any, ...]:
        names = _names_by_identity(self.given)
        swapped = map_tensors(lambda _, values: inputs[names[id(values)]], [*self.given.values()])
        return tuple(swapped)

    def __str__(self) -> str:
        given = (f"{name} {_described(value)}" for name, value in self.given.items())
        return f"case {self.number}: {', '.join(given)}"


def case_of(number: int, arguments: Any, functions: list[Callable[..., Any]]) -> Case:
    """The arguments take their names from the first function whose signature has them all."""
    if not isinstance(arguments, tuple | list):
        raise TypeError(
            f"case {number} is a {type(arguments).__name__}, not a tuple of arguments; "
            "write the cases as [(x, weight), ...], and one argument as (x,)"
        )
    given = dict(zip(_parameter_names(functions, len(arguments)), arguments, strict=True))
    names = _names_by_identity(given)
    inputs = {names[id(values)]: values for _, values in tensors_in(arguments)}
    if meta := [name for name, values in inputs.items() if values.is_meta]:
        raise ValueError(f"case {number}: {meta[0]} is a meta tensor, which has no values")
    trained = tuple(name for name, values in inputs.items() if values.requires_grad)
    return Case(number, given, {name: values.detach() for name, values in inputs.items()}, trained)


def uneven_gradient(like: Tensor, seed: int) -> Float[Tensor, "..."]:
    """Values of both signs, none near 0 or 1, that every half-precision dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    shape = (2, *like.shape, 1 + like.is_complex())
    size, side = torch.rand(shape, generator=generator, device="cpu")
    values = torch.where(size < 0.5, 0.25 + size, 0.75 + size).copysign(side - 0.5)
    values = values.bfloat16().float()
    return (torch.view_as_complex(values) if like.is_complex() else values[..., 0]).to(like)


def _names_by_identity(given: Mapping[str, Any]) -> dict[int, str]:
    names: dict[int, str] = {}
    for name, value in given.items():
        for path, values in tensors_in(value, name):
            names.setdefault(id(values), path)
    return names


def _parameter_names(functions: list[Callable[..., Any]], count: int) -> list[str]:
    for function in functions:
        with suppress(TypeError, ValueError):  # a built-in function may have no signature
            parameters = inspect.signature(function).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            if len(names) >= count:
                return names[:count]
    return [f"argument {place}" for place in range(count)]


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    parts = [_described(values) for _, values in tensors_in(value)]
    return f"({', '.join(parts)})" if parts else f"= {value!r:.40}"
