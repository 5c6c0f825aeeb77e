"""Tell state that grows with each call from noise. Neither gives the same output twice."""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from helpers.numerics.diagnosis.batched_function import Batch, widened
from helpers.numerics.diagnosis.finding import DiagnosisFinding, first_change
from helpers.numerics.modes import EagerDispatchMode
from helpers.numerics.nested import leaves

CALLS = 12
SHUFFLES = 2000  # the real order must beat them all, so noise passes for drift once in 2,000
WATCHED_CALLS = 8  # noise rises through all of these once in 40,320


def growing_state(earlier: list[Batch], again: Callable[[], Batch]) -> DiagnosisFinding | None:
    """`earlier` holds the outputs of the latest calls, which were all the same call."""
    outputs = earlier + [again() for _ in range(CALLS - len(earlier))]
    if _drifts(outputs):
        sign = "its output drifts further with each"
    elif _extent_grows(again):
        sign = "its tensors or offsets grow with each"
    else:
        return None
    experiment = f"made the same call {CALLS} times, and {sign}"
    return first_change("stale-state", experiment, outputs[-1], outputs[0])


def _drifts(outputs: list[Batch]) -> bool:
    """Noise is as far from the last call as from any. Under drift, nearer calls are more alike."""
    rows = [torch.cat([widened(x).double().flatten().cpu() for x in batch]) for batch in outputs]
    if len({len(row) for row in rows}) > 1:
        return False
    points = torch.stack(rows).nan_to_num(0.0, 0.0, 0.0)
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    ranks = distances.unique(return_inverse=True)[1].double()
    generator = torch.Generator().manual_seed(0)
    orders = torch.rand(1 + SHUFFLES, len(rows), generator=generator).argsort(dim=1).double()
    orders[0] = torch.arange(len(rows))
    agreement = ((orders[:, :, None] - orders[:, None]).abs() * ranks).sum((1, 2))
    return bool(agreement[0] > agreement[1:].max())


def _extent_grows(again: Callable[[], Batch]) -> bool:
    """A cache that is never emptied shows in the sizes, even where its effect looks random."""
    extents: list[int] = []
    with suppress(Exception):
        while len(extents) < WATCHED_CALLS and all(a < b for a, b in pairwise(extents)):
            with _Extent() as extent:
                again()
            extents.append(extent.total)
    return len(extents) == WATCHED_CALLS and extents[-2] < extents[-1]


class _Extent(EagerDispatchMode):
    """Adds up the sizes of a run's tensors, and the whole numbers that it works with."""

    total = 0

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.total += sum(value for value in args if type(value) is int)
        for _, _, made in leaves(result):
            if isinstance(made, Tensor):
                counts = made.dtype in (torch.int32, torch.int64) and "attention" not in name
                self.total += made.numel() + (int(made.sum()) if counts else 0)
        return result
