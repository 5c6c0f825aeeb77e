"""Find the precision that a function really works in, where its output's dtype does not say."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from helpers.numerics.modes import EagerDispatchMode
from helpers.numerics.tensors import coarsest, dtype_name, is_fp8
from helpers.numerics.ties import OpRecorder

HALVES = (torch.bfloat16, torch.float16)
ENOUGH_VALUES = 8  # fewer could be short numbers by chance
PRODUCT_SHARE = 0.25


def upcast_from(outputs: Iterable[Tensor]) -> torch.dtype | None:
    """The half-precision dtype that the values were rounded to, if they are stored more widely.

    Whole numbers, and others that do not need all of that dtype's bits, are no evidence.
    """
    wide = [
        x.flatten()[:100_000].cpu() for x in outputs if x.is_floating_point() and x.itemsize > 2
    ]
    values = torch.cat([x.double() for x in wide]) if wide else torch.zeros(0)
    values = values[values.abs() < torch.finfo(torch.float16).max]
    for dtype in HALVES:
        if torch.equal(values.to(dtype).to(values), values):
            odd = values.to(dtype).view(torch.int16) % 2 == 1
            telling = values[odd & (values != values.round())].unique()
            return dtype if len(telling) >= ENOUGH_VALUES else None
    return None


def working_dtype(outputs: list[Tensor], run: Callable[[], Any]) -> tuple[torch.dtype, str]:
    """The dtype to judge a run's outputs by, and a note if that is not their own.

    It is that of the run's matrix products, or where it has none, that of its values.
    """
    own = coarsest(output.dtype for output in outputs)
    if own in HALVES:
        return own, ""
    watch = OpRecorder()
    with suppress(Exception), watch:
        run()
    enough = PRODUCT_SHARE * watch.products.total()
    half = next((dtype for dtype in HALVES if watch.products[dtype] > enough), None)
    if half := half or (None if watch.products else upcast_from(outputs)):
        return half, f"judged as {half}, which the outputs are upcast from; dtype= overrides that"
    plain = is_fp8(own) or not any(output.is_floating_point() for output in outputs)
    return torch.float32 if plain else own, ""


class Unquantised(EagerDispatchMode):
    """A context in which nothing is rounded to whole numbers, or to less than `dtype`.

    Attributes:
        seen: What the run would have rounded to.
        complete: False if it wrote to memory of a narrow dtype, which this cannot prevent.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.complete = dtype, True
        self.seen: dict[str, None] = {}

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if name in ("round", "round_") and source is not None and source.is_floating_point():
            self.seen["whole numbers"] = None
            return source if name == "round_" else source.clone()
        result = func(*args, **kwargs)
        if source is None or not isinstance(result, Tensor) or not self._is_narrow(result.dtype):
            return result
        if name in ("_to_copy", "to") and source.is_floating_point():
            self.seen[dtype_name(result.dtype)] = None
            return source.to(result.device, copy=True)
        if name in ("copy_", "index_put_", "index_copy_", "scatter_"):
            self.seen[dtype_name(result.dtype)] = None
            self.complete = False
        return result

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        if dtype in (torch.int8, torch.uint8) or is_fp8(dtype):
            return dtype != self.dtype
        return dtype in HALVES and coarsest([self.dtype, dtype]) != self.dtype
