"""Find the precision that a function really works in, where its output's dtype does not say."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from helpers.numerics.modes import EagerDispatchMode
from helpers.numerics.nested import tensors_in
from helpers.numerics.report import noting_failure
from helpers.numerics.tensors import coarsest, dtype_name, is_fp8
from helpers.numerics.ties import OpRecorder

HALVES = (torch.bfloat16, torch.float16)
ENOUGH_VALUES = 8  # fewer could be short numbers by chance
MATMUL_SHARE = 0.25  # a run works in half precision if more of its matmuls than this do
WRITES = ("copy_", "index_put_", "index_copy_", "scatter_")


def working_dtype(outputs: list[Tensor], run: Callable[[], Any]) -> tuple[torch.dtype, str]:
    """Return the dtype to judge a run's outputs by, and a note for the report, which may be empty.

    It is that of the run's matmuls, or where it has none, that of its values.
    """
    own = coarsest(output.dtype for output in outputs)
    if own in HALVES:
        return own, ""
    notes: list[str] = []
    recorder = OpRecorder()
    with noting_failure(notes, "watch the precision of the matmuls"), recorder:
        run()
    if recorder.matmuls:
        enough = MATMUL_SHARE * recorder.matmuls.total()
        dtype = next((half for half in HALVES if recorder.matmuls[half] > enough), None)
    else:
        dtype = upcast_from(outputs)
    if dtype:
        notes.append(f"judged as {dtype}, which the outputs are upcast from; dtype= overrides that")
    elif is_fp8(own) or not any(output.is_floating_point() for output in outputs):
        dtype = torch.float32
    return dtype or own, "; ".join(notes)


def upcast_from(outputs: Iterable[Tensor]) -> torch.dtype | None:
    """Return the half precision that the values were rounded to, if they are stored more widely.

    Whole numbers, and others that do not need all of that dtype's bits, are no evidence.
    """
    wide = [
        x.flatten()[:100_000].cpu() for x in outputs if x.is_floating_point() and x.itemsize > 2
    ]
    values = torch.cat([x.double() for x in wide]) if wide else torch.zeros(0)
    values = values[values.abs() < torch.finfo(torch.float16).max]
    for dtype in HALVES:
        if torch.equal(values.to(dtype).to(values), values):
            uses_last_bit = values.to(dtype).view(torch.int16) % 2 == 1
            evidence = values[uses_last_bit & (values != values.round())].unique()
            return dtype if len(evidence) >= ENOUGH_VALUES else None
    return None


class Unquantised(EagerDispatchMode):
    """A context in which no float is rounded to a whole number, or to less than `dtype`.

    A cast that loses nothing, as of a mask to uint8, is no rounding.

    Attributes:
        formats: What the run would have rounded to.
        complete: False if it rounded by writing to a narrow buffer, which this cannot prevent.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.complete = dtype, True
        self.formats: dict[str, None] = {}

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("round", "round_") and not torch.equal(args[0], args[0].round()):
            self.formats["whole numbers"] = None
            return args[0] if name == "round_" else args[0].clone()
        result = func(*args, **kwargs)
        if name in ("_to_copy", "to") and self._is_rounded(args[0], result.dtype):
            self.formats[dtype_name(result.dtype)] = None
            return args[0].to(result.device, copy=True)
        if name in WRITES and any(
            self._is_rounded(source, result.dtype) for _, source in tensors_in(args[1:])
        ):
            self.formats[dtype_name(result.dtype)] = None
            self.complete = False
        return result

    def _is_rounded(self, values: Tensor, target: torch.dtype) -> bool:
        """Return whether `target` is narrower than the working dtype, and cannot hold these."""
        if target == self.dtype or target == values.dtype or not values.is_floating_point():
            return False
        coarser_half = target in HALVES and coarsest([self.dtype, target]) != self.dtype
        if not (coarser_half or is_fp8(target) or target in (torch.int8, torch.uint8)):
            return False
        return not torch.equal(values.to(target).float(), values.float())
