"""The other ways in which one tensor can lie in memory."""

from collections.abc import Callable, Iterator, Sequence

from jaxtyping import Shaped
from torch import Tensor

Values = Shaped[Tensor, "*shape"]
PAD = 16  # elements after each row, which leaves the rows as well aligned as they were


def sliced(values: Values) -> Iterator[tuple[str, Values]]:
    if values.ndim > 1:
        *outer, width = values.shape
        yield "cut from wider rows", _cut_from(values, [*outer, width + PAD])
    if values.ndim > 2:
        taller = [size + 1 for size in values.shape[:-1]]
        yield "cut along its outer axes", _cut_from(values, [*taller, width])
    if values.ndim:
        spread = values.new_empty(*values.shape, 2)[..., 0]
        yield "at every other element", spread.copy_(values)


def transposed(values: Values) -> Iterator[tuple[str, Values]]:
    """Each axis changes places with the next, in memory only."""
    for axis in reversed(range(values.ndim - 1)):
        swapped = values.transpose(axis, axis + 1).contiguous().transpose(axis, axis + 1)
        yield f"with axes {axis} and {axis + 1} transposed", swapped


def broadcast(values: Values) -> Iterator[tuple[str, Values]]:
    """These alone change the values. `y.sum().backward()` sends a gradient like the last."""
    long = [axis for axis, size in enumerate(values.shape) if size > 1]
    if len(long) > 1:
        for axis in (long[0], long[-1]):
            one = values.narrow(axis, 0, 1).contiguous()
            yield f"broadcast along axis {axis}", one.expand(values.shape)
    if long:
        yield "broadcast from one value", values.flatten()[0].clone().expand(values.shape)


def misaligned(values: Values) -> Iterator[tuple[str, Values]]:
    shifted = values.new_empty(values.numel() + 1)[1:].view(values.shape)
    yield "one element off its alignment", shifted.copy_(values)


LAYOUTS: dict[str, Callable[[Tensor], Iterator[tuple[str, Tensor]]]] = {
    "sliced": sliced,
    "transposed": transposed,
    "broadcast": broadcast,
    "misaligned": misaligned,
}


def other_layouts(values: Values, kind: str) -> Iterator[tuple[str, Values]]:
    """The layouts of one kind in which a kernel would find the values at other addresses."""
    seen = {_addresses(values)}
    for words, twin in LAYOUTS[kind](values):
        if _addresses(twin) not in seen:
            seen.add(_addresses(twin))
            yield words, twin


def _cut_from(values: Values, whole: Sequence[int]) -> Values:
    return values.new_empty(whole)[tuple(map(slice, values.shape))].copy_(values)


def _addresses(values: Tensor) -> tuple[int, ...]:
    strides = (step for size, step in zip(values.shape, values.stride(), strict=True) if size > 1)
    return int(values.storage_offset()), *strides
