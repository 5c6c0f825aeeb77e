"""The errors that the command line reports without a traceback."""


class InputError(ValueError):
    """A file, name or argument cannot be used. The message names it and the cause."""


class Failure(RuntimeError):
    """The input was fine, but a run or a build failed."""


def one_line(text: object) -> str:
    """Text that is safe for a terminal: line breaks and control codes become escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def in_short(error: BaseException | None, longest: int = 240) -> str:
    """Another library's error, as one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:longest]}{'...' * (len(text) > longest)}"
