"""Tell a kernel's deliberate refusal, which is a skip, from a crash, which is a finding."""

import dis
import re

WRAPPERS = ("BackwardFailed", "InterpreterError", "CompilationError")
ACCIDENTS = (LookupError, ArithmeticError, AttributeError, NameError, MemoryError, RecursionError)
BAD_ACCESS = re.compile(r"CUDA error(?!.*NOT_SUPPORTED)|misaligned address|out of bounds", re.I)

# Compiled code raises RuntimeError for a check and for an accident alike, so its words decide.
UNSUPPORTED = r"support|not implemented|no available kernel|invalid backend"
OF_A_LAYOUT = UNSUPPORTED + r"|contiguous|stride|storage_offset|align|layout|(row|column).major"
OF_A_SECOND_BACKWARD = UNSUPPORTED + r"|inplace|second time|retain_graph"


def root_cause(error: BaseException) -> BaseException:
    """Return the error that Triton or our backward pass wrapped, or else the error itself."""
    while type(error).__name__ in WRAPPERS and error.__cause__:
        error = error.__cause__
    return error


def is_refusal(error: BaseException, words: str = UNSUPPORTED) -> bool:
    """Return whether an `assert` or a `raise` refused the call, or compiled code with `words`."""
    error = root_cause(error)
    if isinstance(error, ACCIDENTS) or type(error).__name__ in WRAPPERS:
        return False
    if isinstance(error, RuntimeError) and BAD_ACCESS.search(str(error)):
        return False
    if isinstance(error, NotImplementedError) or _from_a_raise_statement(error):
        return True
    return isinstance(error, RuntimeError | ValueError) and bool(re.search(words, str(error), re.I))


def _from_a_raise_statement(error: BaseException) -> bool:
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    if traceback is None:
        return False
    return dis.opname[traceback.tb_frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"
