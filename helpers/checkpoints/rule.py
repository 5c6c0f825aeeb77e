"""What a config allows one module to be."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """The formats that a config allows a module; none means no opinion.

    "plain" is any float, and "unknown" is a quantised format that is not decoded here.
    """

    formats: tuple[str, ...] = ()
    block: tuple[int, int] | None = None
    calibrated: bool = False  # its activations have a stored scale
    blanket: bool = False  # it covers linear layers in general, and does not name this module
    source: str = "config.json"
    unpacked: bool = False  # it was calibrated, and saved as plain numbers beside its scales
    by_column: bool = False  # a stacked weight's channels are its columns
    divisor: int = 1  # the writer passes over a weight whose sides are no multiples of this
    method: str = ""  # the config's quant_method, where its settings are not understood

    def or_plain(self) -> "Rule":
        return self._replace(formats=(*self.formats, "plain")) if self.formats else self


Rules = Callable[[str], Rule]
PLAIN = Rule(("plain",))


def block_size(sizes: Any) -> tuple[int, int] | None:
    if sizes is None:
        return None
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"the block size is {sizes}")
    return rows, columns
