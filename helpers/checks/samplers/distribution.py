"""The distribution that a sampler should follow, and how exactly it is known."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int

from helpers.numerics.working_dtype import HALVES
from helpers.runtime.errors import InputError

PerToken = Float[np.ndarray, " vocabulary"]
Ids = Int[np.ndarray, " draws"]
LEAST_SLACK = 1e-6  # a float32 softmax is off by several of its last places
SUM_SLACK = 2e-3


@dataclass(frozen=True)
class Distribution:
    """Probabilities that sum to 1, and the least and the most that each was before rounding."""

    p: PerToken
    low: PerToken
    high: PerToken
    note: str = ""

    @cached_property
    def ranked(self) -> Int[np.ndarray, " support"]:
        """The tokens that can be drawn, the likeliest first."""
        return np.argsort(-self.p, kind="stable")[: np.count_nonzero(self.high)]

    def summed_in_float32(self) -> "Distribution":
        """What a search of a float32 running sum draws, as `torch.multinomial` does on a CPU."""
        edges = np.cumsum(self.p.astype(np.float32))
        q = np.diff((edges / edges[-1]).astype(np.float64), prepend=0)
        return Distribution(q, (q + self.low - self.p).clip(0), (q + self.high - self.p).clip(0, 1))


def read_distribution(probabilities: Any, dtype: torch.dtype | None = None) -> Distribution:
    """Check the user's probabilities. `dtype` is what they were rounded to, if that is known."""
    given = _one_row(probabilities)
    values = given.double().numpy()
    if dtype is not None and dtype not in (*HALVES, torch.float32, torch.float64):
        raise InputError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {dtype}")
    if np.isnan(values).any():
        raise InputError(f"probabilities has NaN, first at token {np.isnan(values).argmax()}")
    if values.min() < 0 or values.max() > 1 + SUM_SLACK:
        raise InputError(
            f"probabilities run from {values.min():.3g} to {values.max():.3g}, and not within 0 to "
            "1. For logits or log-probabilities, pass their softmax; divide counts by their sum"
        )
    rounded_to = dtype or _precision_of(given)
    slack = max(torch.finfo(rounded_to).eps, LEAST_SLACK)
    underflow = 2.0**-25 if rounded_to == torch.float16 else 0.0  # half its smallest number
    total = values.sum()
    if not total or abs(total - 1) > SUM_SLACK + slack + underflow * len(values):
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
        note = f"the probabilities are taken as rounded to {rounded_to}, so each may be off by "
        note += f"{slack:.1%}" + f" and {underflow:.0e}" * bool(underflow)
        note += "; pass dtype=torch.float32 if the sampler uses these very values"
    return Distribution(p, low, high.clip(max=1), note)


def _one_row(probabilities: Any) -> torch.Tensor:
    try:
        given = probabilities
        if not isinstance(given, torch.Tensor):
            given = torch.from_numpy(np.array(given))
    except (TypeError, ValueError, RuntimeError) as error:
        kind = type(probabilities).__name__
        raise InputError(f"probabilities must be a row of numbers; this {kind} is not") from error
    if given.is_complex():
        raise InputError(f"probabilities must be real, not {given.dtype}")
    if not given.ndim or not given.numel() or given.shape[-1] != given.numel():
        raise InputError(
            f"probabilities must have the shape (vocabulary,), not {tuple(given.shape)}; "
            "check one position of one request at a time"
        )
    return given.detach().cpu().reshape(-1)


def _precision_of(given: torch.Tensor) -> torch.dtype:
    """The tensor's own half precision, or one that its values show they have been through."""
    if given.dtype in HALVES:
        return given.dtype
    wide = given.double()
    mantissas = torch.frexp(wide).mantissa * 16
    if wide.sum() == 1 and torch.equal(mantissas, mantissas.round()):
        return torch.float64  # such as 1/2, 3/8 and 1/8, which are meant exactly
    return next((h for h in HALVES if torch.equal(wide.to(h).double(), wide)), torch.float32)
