"""The one error that the command line reports as a single line."""


class InputError(ValueError):
    """A file, name or argument cannot be used. The message names it and the cause."""
