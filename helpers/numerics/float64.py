"""Run a function in float64, though it asks for float32 or holds narrower tensors of its own."""

from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakSet

import torch
from jaxtyping import Float64
from torch import Tensor

from helpers.numerics.modes import MATMULS, EagerDispatchMode
from helpers.numerics.nested import map_tensors, tensors_in
from helpers.numerics.noise import perturb
from helpers.numerics.tensors import is_plain
from helpers.numerics.working_dtype import HALVES

WIDER = dict.fromkeys((*HALVES, torch.float32), torch.float64) | {torch.complex64: torch.complex128}
SUMS = {"sum", "mean", "var", "var_mean", "cumsum", "native_layer_norm", "native_group_norm"}
SOFTMAXES = {"_softmax", "_safe_softmax"}


class InFloat64(EagerDispatchMode):
    """A context in which float32 means float64. A cast to a narrower dtype still rounds."""

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.ops.aten.view.dtype and args[0].dtype == torch.float64:
            raise TypeError("it reads the bits of a tensor, which upcasting has changed")
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        draws = torch.Tag.nondeterministic_seeded in func.tags  # float64 would draw other numbers
        if kwargs.get("dtype") == torch.float32 and not draws:
            kwargs = kwargs | {"dtype": torch.float64}
        if any(x.dtype in (torch.float32, torch.float64) for _, x in tensors_in(args)):
            args = map_tensors(lambda _, values: _upcast(values), args)
        result = func(*args, **kwargs)
        return map_tensors(lambda _, x: x.double() if x.dtype == torch.float32 else x, result)


class TensorCores(InFloat64):
    """A float64 context with the rounding that no kernel in `dtype` escapes.

    Sums are off by a ULP of float32. Matmuls and softmaxes have only `dtype`'s digits, if they
    come from the `narrow` tensors. Others, such as RoPE's angles, are finer in any kernel.
    """

    def __init__(self, dtype: torch.dtype, narrow: Iterable[Tensor]) -> None:
        super().__init__()
        self.dtype, self._seeds = dtype, count()
        self._narrow: WeakSet[Any] = WeakSet()
        self._mark(narrow)

    def _mark(self, tensors: Iterable[Tensor]) -> None:
        self._narrow.update(values.untyped_storage() for values in tensors if is_plain(values))

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        narrow = any(
            is_plain(values) and values.untyped_storage() in self._narrow
            for _, values in tensors_in(args)
        )
        if name in SUMS and not func._schema.is_mutable:
            args = map_tensors(partial(self._perturbed, torch.float32), args)
        if name in SOFTMAXES:  # its rows then sum to one only roughly, as where it is recomputed
            exact = super().on_op(name, func, args, kwargs)
            result = self._perturbed(self.dtype if narrow else torch.float32, "", exact)
            total = args[0].logsumexp(args[1], keepdim=True).nan_to_num(0, 0, 0)
            result = result * (self._perturbed(torch.float32, "", total) - total).exp()
        elif narrow and name in MATMULS:
            args = map_tensors(self._rounded, args)
            result = map_tensors(self._rounded, super().on_op(name, func, args, kwargs))
        else:
            result = super().on_op(name, func, args, kwargs)
        if narrow and not name.startswith("new_") and not name.endswith("_like"):
            self._mark(values for _, values in tensors_in(result))
        return result

    def _perturbed(self, dtype: torch.dtype, path: str, values: Tensor) -> Tensor:
        if values.dtype != torch.float64 or not is_plain(values):
            return values
        ulps = 2 if dtype == torch.float32 else 0.3  # the second is one rounding, on average
        return perturb(values, dtype, next(self._seeds), ulps, evenly=False)

    def _rounded(self, path: str, values: Float64[Tensor, "*shape"]) -> Float64[Tensor, "*shape"]:
        """Return the values rounded as if the dtype had no limit on its exponent."""
        if values.dtype != torch.float64:
            return values
        fraction, exponent = torch.frexp(values)
        return torch.ldexp(fraction.to(self.dtype).double(), exponent.double())


def _upcast(values: Tensor) -> Tensor:
    return values.to(WIDER.get(values.dtype, values.dtype))
