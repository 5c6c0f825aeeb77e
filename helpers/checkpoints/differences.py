"""Compare two dumps of tensors, key by key."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from helpers.checkpoints.dumps import Dump
from helpers.numerics.comparison import Comparison, compare
from helpers.numerics.distances import as_rows
from helpers.numerics.tensors import PIECE, nans_in
from helpers.numerics.tolerance import Tolerance
from helpers.runtime.errors import InputError
from helpers.runtime.text import counted

BEFORE_LAYERS = re.compile(r"input|embed|\bw[tp]e\b")


class Difference(NamedTuple):
    """How one key compares. It is "equal", "close", "differs", "shape", "missing" or "nan"."""

    key: str
    status: str
    detail: str
    numbers: Comparison | None = None

    @property
    def ok(self) -> bool:
        return self.status in ("equal", "close")


def differences(a: Dump, b: Dump, tolerance: float | None = None) -> Iterator[Difference]:
    """A result for each key of either dump. `b` is the expected one.

    Values within a relative error of `tolerance` are "close", unless a row or a value stands out.
    Integers, such as token ids and packed codes, must be equal.
    A tensor with no name, as in a .npy file, is paired with the other dump's only tensor.
    """
    if len(a.keys) == len(b.keys) == 1 and "" in (*a.keys, *b.keys):
        yield _of(a.keys[0] or b.keys[0], a.read(*a.keys), b.read(*b.keys), tolerance)
        return
    in_a, in_b = set(a.keys), set(b.keys)
    for key in _in_natural_order(a.keys + b.keys):
        if key in in_a and key in in_b:
            yield _of(key, a.read(key), b.read(key), tolerance)
        else:
            yield Difference(key, "missing", f"only in {(a if key in in_a else b).path}")


def _in_natural_order(keys: list[str]) -> list[str]:
    """Inputs and embeddings, then layers.2 before layers.10, and then keys with no number."""

    def place(key: str) -> tuple[int, list[Any]]:
        parts = re.split(r"([0-9]{1,18})", key)
        stage = 1 if len(parts) > 1 else 0 if BEFORE_LAYERS.search(key) else 2
        return stage, [int(part) if n % 2 else part for n, part in enumerate(parts)]

    return sorted(dict.fromkeys(keys), key=place)


def _of(key: str, a: Tensor, b: Tensor, tolerance: float | None) -> Difference:
    if a.shape != b.shape:
        return Difference(key, "shape", f"shapes differ: {tuple(a.shape)} against {tuple(b.shape)}")
    try:
        numbers = compare(a, b)
    except (RuntimeError, KeyError) as error:
        raise InputError(f"{key}: {a.dtype} cannot be compared with {b.dtype}") from error
    detail = str(numbers).replace("\n", "; ")
    if a.dtype != b.dtype:
        detail += f" ({a.dtype} against {b.dtype})".replace("torch.", "")
    status = "equal" if numbers.equal else "differs"
    can_round = a.is_floating_point() or b.is_floating_point()
    if not numbers.equal and tolerance is not None and can_round:
        verdict = Tolerance.chosen(tolerance).judge(as_rows(a), as_rows(b))
        status = "differs" if verdict.wrong else "close"
        if verdict.wrong and numbers.rel_l2 <= tolerance:
            detail += f"; yet, any masks aside, {verdict.text}"
    if status != "differs" and (nans := nans_in(b)):
        status = status if _has_a_number(b) else "nan"
        detail += f"; {counted(nans, 'value')} NaN in both"
    return Difference(key, status, detail, numbers)


def _has_a_number(values: Tensor) -> bool:
    """Return whether any value is finite and not zero, which is what fills an unused cache."""
    return any(piece.double().nan_to_num(0, 0, 0).any() for piece in values.flatten().split(PIECE))
