"""What the toolkit's results have in common."""


class Report:
    """A result whose `str` is also what a prompt or a notebook cell shows."""

    def __repr__(self) -> str:
        return str(self)
