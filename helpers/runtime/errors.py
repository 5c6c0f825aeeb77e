"""The errors that the command line reports without a traceback, and where an error was raised."""

import dis
from typing import NamedTuple


class InputError(ValueError):
    """A file, name or argument cannot be used. The message names it and the cause."""


class Failure(RuntimeError):
    """The input was fine, but a run or a build failed."""


class RaiseSite(NamedTuple):
    """The innermost frame of a traceback.

    Attributes:
        deliberate: Whether a `raise` or an `assert` is there. Python and compiled code raise the
            same types by accident, as in a failed unpacking.
    """

    module: str
    file: str
    line: int
    deliberate: bool


def raise_site(error: BaseException) -> RaiseSite:
    """Return where a caught exception was raised."""
    traceback = error.__traceback__
    if traceback is None:
        return RaiseSite("", "", 0, False)
    while traceback.tb_next:
        traceback = traceback.tb_next
    frame = traceback.tb_frame
    deliberate = dis.opname[frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"
    module = frame.f_globals.get("__name__", "")
    return RaiseSite(module, frame.f_code.co_filename, traceback.tb_lineno, deliberate)
