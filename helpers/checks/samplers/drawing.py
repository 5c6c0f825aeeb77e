"""Call a sampler, and refuse what is not a row of token ids."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from helpers.checks.samplers.distribution import Ids
from helpers.runtime.errors import InputError


def collect(draw: Callable[[int], Any], draws: int, batch: int) -> Ids:
    """All the draws in order, from calls for at most `batch` each."""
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
