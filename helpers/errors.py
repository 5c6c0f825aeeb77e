"""The errors that the command line reports without a traceback."""


class InputError(ValueError):
    """A file, name or argument cannot be used. The message names it and the cause."""


class Failure(RuntimeError):
    """The input was fine, but a run or a build failed."""
