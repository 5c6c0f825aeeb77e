"""Decide what an interpreted `tl.load` with a mask and no `other` gives where it is masked.

Triton leaves those values undefined. Its interpreter gives zeros, which hide the bug from a sum.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

INTERPRETER = "triton.runtime.interpreter"
FP8_NAN = 0x7F


@contextmanager
def masked_loads_giving(value: float) -> Iterator[None]:
    """Fill the undefined values with `value`. Integers may be indices, so they get 1 or 2."""
    if value == 0 or (interpreter := sys.modules.get(INTERPRETER)) is None:
        yield
        return
    builder, semantic = interpreter.interpreter_builder, interpreter.TritonSemantic
    real_load, real_masked_load = semantic.load, builder.create_masked_load
    other_given = False

    def load(self: Any, pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal other_given
        other_given = other is not None  # the builder gets None for a scalar zero too
        try:
            return real_load(self, pointers, mask, other, *args, **kwargs)
        finally:
            other_given = False

    def masked_load(pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = real_masked_load(pointers, mask, other, *args, **kwargs)
        if other is None and not other_given:
            if loaded.data.dtype.kind == "f":
                filler = value
            else:
                filler = FP8_NAN if loaded.dtype.is_floating() else 1 + (value < 0)
            loaded.data = np.where(mask.data, loaded.data, loaded.data.dtype.type(filler))
        return loaded

    with (
        patch.object(semantic, "load", load),
        patch.object(builder, "create_masked_load", masked_load),
    ):
        yield
