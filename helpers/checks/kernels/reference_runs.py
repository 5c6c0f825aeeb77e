"""Run a kernel's reference: in the case's dtypes, in float64, and as tensor cores would."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from helpers.checks.kernels.case import INCOMING, Case, uneven_gradient
from helpers.checks.kernels.one_call import Function, Result, Watch, call, said, unwatched
from helpers.numerics.float64 import WIDER, InFloat64, TensorCores
from helpers.numerics.modes import EagerDispatchMode
from helpers.numerics.nested import tensors_in
from helpers.numerics.noise import perturb
from helpers.numerics.nonfinite import nonfinite_kind
from helpers.numerics.tensors import coarsest, is_inexact, same_layout

PUSH = 8  # steps of float32


def with_incoming(reference: Function, case: Case) -> Case:
    """The case, with an uneven gradient for each output that the reference can differentiate."""
    try:
        result = call(reference, case, watch=unwatched)
    except Exception:
        result = narrow_and_exact(reference, case)[1]
    pulls = (uneven_gradient(result.parts[name], seed) for seed, name in enumerate(result.tracked))
    names = (INCOMING + name for name in result.tracked)
    return replace(case, incoming=dict(zip(names, pulls, strict=True)))


def narrow_and_exact(reference: Function, case: Case) -> tuple[Result | None, Result]:
    """The run in the case's dtypes, if it works, and the one in float64, or else the same one."""
    narrow, failure = None, None
    try:
        narrow = call(reference, case, watch=unwatched)
    except Exception as error:
        failure = error
    watches: list[Watch] = [lambda placed: InFloat64(), unwatched]
    for watch in watches:
        with suppress(Exception):
            exact = call(reference, _in_float64(case), watch=watch)
            if narrow is None or _shapes(exact) == _shapes(narrow):
                return narrow, exact
    if narrow is None:
        assert failure is not None
        raise ValueError(f"the reference fails on {case}; {said(failure)}") from failure
    return narrow, narrow


def on_tensor_cores(
    reference: Function, case: Case, dtype: torch.dtype, stated: torch.dtype | None
) -> dict[str, Tensor]:
    """The parts of the run in float64, with the products of `dtype`'s tensors rounded to it."""
    narrow = [
        name
        for name, values in case.tensors.items()
        if is_inexact(values.dtype) and coarsest([values.dtype, stated]) == dtype
    ]
    watch: Watch = lambda placed: TensorCores(dtype, map(placed.__getitem__, narrow))  # noqa: E731
    return call(reference, _in_float64(case), watch=watch).parts


def pushed(reference: Function, case: Case, seed: int) -> dict[str, Tensor]:
    """The parts of the run in float64, with the inputs pushed just far enough to tip a tie."""
    wide = _in_float64(case)
    floats = {name: x for name, x in wide.inputs.items() if x.dtype == torch.float64}
    moved = {
        name: perturb(x, torch.float32, seed * len(floats) + place, PUSH, evenly=False)
        for place, (name, x) in enumerate(floats.items())
    }
    return call(reference, wide.changed(moved), watch=lambda placed: InFloat64()).parts


def overflows(reference: Function, case: Case) -> bool:
    """Whether the run in the case's dtypes makes an infinity of finite float16 values."""
    watch = _Overflows()
    with suppress(Exception):
        call(reference, case, watch=lambda placed: watch)
    return watch.seen


class _Overflows(EagerDispatchMode):
    seen = False

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [values for _, values in tensors_in(args)]
        masks = any(isinstance(one, float) and math.isinf(one) for one in args)
        finite = bool(given) and not masks and not any(map(nonfinite_kind, given))
        result = func(*args, **kwargs)
        if finite and "empty" not in name:
            halves = (x for _, x in tensors_in(result) if x.dtype == torch.float16)
            self.seen |= any(map(nonfinite_kind, halves))
        return result


def _in_float64(case: Case) -> Case:
    storages: dict[Any, Tensor] = {}
    tensors = case.tensors.items()
    return case.changed({n: same_layout(x, WIDER.get(x.dtype), None, storages) for n, x in tensors})


def _shapes(result: Result) -> dict[str, torch.Size]:
    return {part: values.shape for part, values in result.parts.items()}
