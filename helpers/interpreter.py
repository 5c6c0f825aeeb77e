"""Turn on Triton's interpreter, which runs its kernels on a CPU."""

import os
from typing import Any

from helpers import machine


def interpret_triton() -> None:
    """Call this before anything imports Triton."""
    os.environ["TRITON_INTERPRET"] = "1"
    if (machine.version("triton") or "").startswith("3.6."):
        _mend_indexing()


def require_interpreter() -> None:
    """Refuse to go on to a kernel on a CPU if Triton was imported to compile."""
    import triton

    if isinstance(triton.language.sum, triton.JITFunction):
        raise RuntimeError("on a CPU, set TRITON_INTERPRET=1 before Triton is first imported")


def _mend_indexing() -> None:
    """Triton 3.6 calls `int` on arrays of one element, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    prepare = interpreter._patch_lang_tensor

    def prepare_and_mend(tensor: type, scope: Any) -> None:
        prepare(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    if prepare.__name__ != prepare_and_mend.__name__:
        interpreter._patch_lang_tensor = prepare_and_mend
