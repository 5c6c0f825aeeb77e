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
    real_load = interpreter.interpreter_builder.create_masked_load

    def load(pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = real_load(pointers, mask, other, *args, **kwargs)
        if other is None:
            if loaded.data.dtype.kind == "f":
                filler = value
            else:
                filler = FP8_NAN if loaded.dtype.is_floating() else 1 + (value < 0)
            loaded.data = np.where(mask.data, loaded.data, loaded.data.dtype.type(filler))
        return loaded

    with patch.object(interpreter.interpreter_builder, "create_masked_load", load):
        yield
