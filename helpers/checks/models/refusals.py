"""Tell a model's deliberate refusal of a call from a crash."""

import dis
import sys
from traceback import walk_tb

import torch

REFUSALS = (NotImplementedError, ValueError, ImportError)
# When one of these rejects its arguments, the model has called it wrongly.
BELOW_THE_MODEL = {"torch", "numpy", "triton", "einops", *sys.stdlib_module_names}


def is_refusal(error: Exception) -> bool:
    """Return whether a caught error says that the call is unsupported, or too large here."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if isinstance(error, TypeError):  # the model's signature has no place for our argument
        entered = any(frame.f_code.co_name in ("forward", "generate") for frame in frames)
        return not entered and "unexpected keyword argument" in str(error)
    if isinstance(error, REFUSALS):  # Python raises these too, as in a failed unpacking
        package = frames[-1].f_globals.get("__name__", "").partition(".")[0]
        return package not in BELOW_THE_MODEL and _from_raise_statement(error)
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def _from_raise_statement(error: Exception) -> bool:
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
