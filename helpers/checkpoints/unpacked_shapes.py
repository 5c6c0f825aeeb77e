"""The name and shape that each stored tensor has in the model, once any packing is undone."""

from collections.abc import Mapping
from typing import NamedTuple

from helpers.checkpoints.files import parse_object
from helpers.checkpoints.layouts import Shape, Stored, packed_shape
from helpers.checkpoints.shards import PLAIN_DTYPES, Entry
from helpers.runtime.errors import InputError

MOST_STATE_BYTES = 10_000


class Unpacked(NamedTuple):
    """`shape` is None where the packing is not known, or the tensor's shard is absent."""

    shape: Shape | None
    quantised: bool = False


def weight_name(module: str, weight: str) -> str:
    """Return the plain name of a module's weight. A bare parameter is a module of its own."""
    return f"{module}.weight" if weight.startswith(f"{module}.") else module


def unpacked(module: str, stored: Stored, entries: Mapping[str, Entry]) -> Unpacked:
    weight = stored.parts.get("weight")
    if weight is None:
        return Unpacked(None, True)
    if stored.format in PLAIN_DTYPES.values():
        return Unpacked(weight.shape)
    if stored.format in ("nvfp4", "mxfp4"):
        *stack, rows, size = packed_shape(weight)
        sides = (2 * rows, size) if stored.transposed else (rows, 2 * size)
        return Unpacked((*stack, *sides), True)
    if stored.format != "unknown":
        return Unpacked(weight.shape, True)
    return Unpacked(_undecoded_shape(module, stored, entries), True)


def _undecoded_shape(module: str, stored: Stored, entries: Mapping[str, Entry]) -> Shape | None:
    """Return the shape of a weight in a format that is not decoded, where the format tells it."""
    weight, scale = stored.parts["weight"], stored.parts.get("scale")
    for kind in ("nf4", "fp4"):
        if state := entries.get(f"{module}.weight.quant_state.bitsandbytes__{kind}"):
            return _noted_shape(state)
    if scale is None or len(weight.shape) != 2:
        return None
    rows, columns = weight.shape
    if (noted := entries.get(f"{module}.weight_shape")) and noted.shape == (2,):
        shape = tuple(noted.read().tolist())  # compressed-tensors
        return shape if shape[0] == rows else None
    if weight.name.endswith(".qweight"):
        zeros, groups = (entries.get(f"{module}.{name}") for name in ("qzeros", "g_idx"))
        if groups and len(groups.shape) == 1 and scale.shape[1:] == (columns,):
            return columns, groups.shape[0]  # GPTQ packs the inputs
        if zeros and scale.shape[1:] == (8 * columns,) and zeros.shape == (scale.shape[0], columns):
            return 8 * columns, rows  # AWQ packs the outputs
        return None
    by_row = scale.shape in ((), (1,), (rows,), (rows, 1))
    is_int8 = weight.dtype == "I8" and weight.name.endswith((".weight", "qdata"))
    return weight.shape if is_int8 and by_row else None


def _noted_shape(state: Entry) -> Shape | None:
    """bitsandbytes keeps a weight's shape as JSON in a tensor of bytes."""
    try:
        shape = parse_object(state.raw(0, MOST_STATE_BYTES).tobytes(), state.name).get("shape")
    except InputError:
        return None
    return tuple(shape) if isinstance(shape, list) and all(type(n) is int for n in shape) else None
