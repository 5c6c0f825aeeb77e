"""Read and validate the target distribution, and the draws that should follow it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped

from helpers.numerics.working_dtype import HALVES
from helpers.runtime.errors import InputError

PerToken = Float[np.ndarray, " vocabulary"]
Ids = Int[np.ndarray, " draws"]
MIN_RELATIVE_ERROR = 1e-6  # a float32 softmax is off by several ULPs
SUM_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Distribution:
    """Probabilities that sum to 1, with bounds on what each was before it was rounded."""

    p: PerToken
    low: PerToken
    high: PerToken
    note: str = ""

    @cached_property
    def ranked(self) -> Int[np.ndarray, " support"]:
        """The tokens that can be drawn, the likeliest first."""
        return np.argsort(-self.p, kind="stable")[: np.count_nonzero(self.high)]

    def summed_in_float32(self) -> "Distribution":
        """Return what a search of a float32 cumsum draws, as in `torch.multinomial` on a CPU."""
        edges = np.cumsum(self.p.astype(np.float32))
        q = np.diff((edges / edges[-1]).astype(np.float64), prepend=0)
        return Distribution(q, (q + self.low - self.p).clip(0), (q + self.high - self.p).clip(0, 1))


def read_distribution(probabilities: Any, dtype: torch.dtype | None = None) -> Distribution:
    """Validate the user's probabilities. `dtype` is what they were rounded to, if known."""
    row = _one_row(probabilities)
    values = row.double().numpy()
    if dtype is not None and dtype not in (*HALVES, torch.float32, torch.float64):
        raise InputError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {dtype}")
    if np.isnan(values).any():
        raise InputError(f"probabilities has NaN, first at token {np.isnan(values).argmax()}")
    if values.min() < 0 or values.max() > 1 + SUM_TOLERANCE:
        raise InputError(
            f"probabilities run from {values.min():.3g} to {values.max():.3g}, and not within 0 to "
            "1. For logits or log-probabilities, pass their softmax; divide counts by their sum"
        )
    rounded_to = dtype or _rounded_dtype(row)
    slack = max(torch.finfo(rounded_to).eps, MIN_RELATIVE_ERROR)
    underflow = 2.0**-25 if rounded_to == torch.float16 else 0.0  # half its smallest number
    total = values.sum()
    if not total or abs(total - 1) > SUM_TOLERANCE + slack + underflow * len(values):
        raise InputError(
            f"probabilities sum to {total:.6g}, and not to 1. For logits, pass their softmax; "
            "after top-k or top-p, divide by the sum"
        )
    # The sampler may use the values from before the rounding, or these divided by their sum.
    p = values / total
    low = np.minimum(p, values - underflow).clip(min=0) * (1 - slack)
    high = np.maximum(p, values + underflow) * (1 + slack)
    note = ""
    if rounded_to in HALVES:
        error = f"{slack:.1%} and {underflow:.0e}" if underflow else f"{slack:.1%}"
        note = (
            f"the probabilities are taken as rounded to {rounded_to}, so each may be off by "
            f"{error}; pass dtype=torch.float32 if the sampler uses these very values"
        )
    return Distribution(p, low, high.clip(max=1), note)


def _one_row(probabilities: Any) -> Shaped[torch.Tensor, " vocabulary"]:
    try:
        row = probabilities
        if not isinstance(row, torch.Tensor):
            row = torch.from_numpy(np.array(row))
    except (TypeError, ValueError, RuntimeError) as error:
        kind = type(probabilities).__name__
        raise InputError(f"probabilities must be a row of numbers; this {kind} is not") from error
    if row.is_complex():
        raise InputError(f"probabilities must be real, not {row.dtype}")
    if not row.ndim or not row.numel() or row.shape[-1] != row.numel():
        raise InputError(
            f"probabilities must have the shape (vocabulary,), not {tuple(row.shape)}; "
            "check one position of one request at a time"
        )
    return row.detach().cpu().reshape(-1)


def _rounded_dtype(row: Shaped[torch.Tensor, " vocabulary"]) -> torch.dtype:
    """Return the row's half-precision dtype, or one that holds all of its values exactly.

    Unlike `upcast_from`, this needs no minimum of evidence. Too coarse a guess only widens the
    bounds, while too fine a guess would break the false-alarm rate on a small vocabulary.
    """
    if row.dtype in HALVES:
        return row.dtype
    wide = row.double()
    mantissas = torch.frexp(wide).mantissa * 16
    if wide.sum() == 1 and torch.equal(mantissas, mantissas.round()):
        return torch.float64  # such as 1/2, 3/8 and 1/8, which are meant exactly
    return next((h for h in HALVES if torch.equal(wide.to(h).double(), wide)), torch.float32)


def collect_draws(draw: Callable[[int], Any], draws: int, batch: int) -> Ids:
    """Return all the draws in order, from calls for at most `batch` each."""
    parts = []
    for done in range(0, draws, batch):
        n = min(batch, draws - done)
        try:
            result = draw(n)
        except Exception as error:
            error.add_note(f"check_sampler called draw({n}); batch= asks for fewer at a time")
            raise
        parts.append(_as_ids(result, n))
    return np.concatenate(parts)


def _as_ids(result: Any, n: int) -> Ids:
    if result is None or isinstance(result, str):
        raise InputError(f"draw({n}) must return {n} token ids, not {type(result).__name__}")
    if isinstance(result, Iterator):
        result = list(islice(result, n + 1))
    try:
        ids = _as_array(result)
    except ValueError as error:
        raise InputError(f"draw({n}) must return {n} token ids, not unequal rows") from error
    if ids.size != n or (ids.ndim and n not in ids.shape):
        raise InputError(
            f"draw({n}) must return {n} token ids, but its {type(result).__name__} has the shape "
            f"{ids.shape}"
        )
    if ids.dtype.kind not in "iu":
        raise InputError(
            f"draw({n}) must return integer token ids, not {getattr(result, 'dtype', ids.dtype)}"
        )
    return ids.reshape(-1).astype(np.int64)  # a copy, since a sampler may reuse its buffer


def _as_array(result: Any) -> np.ndarray:
    if isinstance(result, torch.Tensor):
        return (result.float() if result.is_floating_point() else result).numpy(force=True)
    if isinstance(result, list | tuple) and result and isinstance(result[0], torch.Tensor):
        return np.array([_as_array(one) for one in result])
    return np.asarray(result)
