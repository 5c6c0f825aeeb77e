"""Turn on Triton's interpreter, which runs its kernels on a CPU, and work around its bugs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from helpers.runtime import machine

_refusing_always = False
_refusing_contexts = 0


class InterpretedBfloat16Error(ValueError):
    """A kernel used bfloat16 under the interpreter, which computes on its bits as integers."""


def interpret_triton() -> None:
    """Turn on the interpreter, and make it refuse bfloat16. Call this before importing Triton."""
    global _refusing_always
    os.environ["TRITON_INTERPRET"] = "1"
    _refusing_always = True
    _patch_interpreter()


def require_interpreter() -> None:
    """Refuse to go on to a kernel on a CPU if Triton was imported to compile."""
    import triton

    if isinstance(triton.language.sum, triton.JITFunction):
        raise RuntimeError("on a CPU, set TRITON_INTERPRET=1 before Triton is first imported")
    _patch_interpreter()


@contextmanager
def refusing_bfloat16() -> Iterator[None]:
    """Make an interpreted launch that uses bfloat16 raise `InterpretedBfloat16Error`."""
    global _refusing_contexts
    _patch_interpreter()
    _refusing_contexts += 1
    try:
        yield
    finally:
        _refusing_contexts -= 1


@cache
def _patch_interpreter() -> None:
    if not machine.has("triton"):
        return
    import triton
    from triton.runtime import interpreter

    if triton.__version__.startswith("3.6."):
        _fix_indexing(interpreter)
    _fix_comparisons(interpreter)
    _watch_for_bfloat16(interpreter)


def _fix_indexing(interpreter: Any) -> None:
    """Triton 3.6 calls `int` on arrays of one element, which NumPy refuses from 2.4 on."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


def _fix_comparisons(interpreter: Any) -> None:
    """Label the result of a comparison as boolean.

    The interpreter labels it with its operands' dtype, and broadcasts a scalar in that dtype. So
    `(row < rows) & (columns < n)` is an int32 mask, which Triton 3.9 cannot load with.
    """
    binary_op = interpreter.InterpreterBuilder.binary_op

    def labelled_binary_op(builder: Any, left: Any, right: Any, operation: Any) -> Any:
        result = binary_op(builder, left, right, operation)
        if result.data.dtype.kind == "b":
            result.dtype = interpreter.tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = labelled_binary_op


def _watch_for_bfloat16(interpreter: Any) -> None:
    """Hook the two ways in: a tensor argument, and a cast or a constant inside the kernel."""
    convert_argument = interpreter._implicit_cvt
    bfloat16_type = interpreter.InterpreterBuilder.get_bf16_ty

    def checked_argument(argument: Any) -> Any:
        if _refusing() and str(getattr(argument, "dtype", "")) in ("torch.bfloat16", "bf16"):
            _refuse()
        return convert_argument(argument)

    def checked_type(builder: Any) -> Any:
        if _refusing():
            _refuse()
        return bfloat16_type(builder)

    interpreter._implicit_cvt = checked_argument
    interpreter.InterpreterBuilder.get_bf16_ty = checked_type


def _refusing() -> bool:
    return _refusing_always or _refusing_contexts > 0


def _refuse() -> NoReturn:
    raise InterpretedBfloat16Error(
        "Triton's interpreter computes wrongly in bfloat16; use float16 or float32, or a GPU"
    )
