"""Turn any array of numbers into a tensor, and copy tensors without changing their layout."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from helpers.numerics.nested import is_numeric

WHOLE_STORAGE = 1 << 24  # bytes. Of a larger storage, only the part around a view is copied.
ALIGNMENT = 512  # elements


def as_tensor(value: Any) -> Shaped[Tensor, "..."]:
    """A dense, real tensor without gradients. Complex values gain a last axis of two."""
    tensor = as_dense(value).resolve_neg()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_dense(value: Any) -> Shaped[Tensor, "..."]:
    """A dense tensor without gradients, of the value's own dtype and strides where it has them."""
    if isinstance(value, list | tuple) and value and all(isinstance(v, Tensor) for v in value):
        value = torch.stack([as_dense(part).to(value[0].device) for part in value])
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"expected a tensor or an array of numbers, not {type(value).__name__}")
        odd = any(stride < 0 or stride % array.itemsize for stride in array.strides)
        native = array.dtype.newbyteorder("=")
        return torch.from_numpy(np.require(array, native, ["C", "W"] if odd else ["W"]))
    if value.is_meta:
        raise ValueError("it is a meta tensor, which has no values")
    if value.is_nested:
        return torch.nested.to_padded_tensor(value.detach(), 0)
    return value.detach().dequantize() if value.is_quantized else value.detach().to_dense()


def is_one_array(value: Any) -> bool:
    """An array of numbers, or lists of them that are alike and so stack into one."""

    def kind(part: Any) -> Any:
        if isinstance(part, Tensor | np.ndarray):
            return part.shape, part.dtype
        if is_numeric(part):
            return np.shape(part)
        if not isinstance(part, list | tuple | range):
            return None
        kinds = {kind(item) for item in part}
        return None if None in kinds or len(kinds) > 1 else (len(part), *kinds)

    if isinstance(value, Tensor | np.ndarray) or hasattr(value, "__array__"):
        return True
    return kind(value) is not None


def same_layout(
    values: Shaped[Tensor, "*shape"],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    storages: dict[Any, Tensor] | None = None,
) -> Shaped[Tensor, "*shape"]:
    """A copy with the same strides, offset and neighbours in memory, which `clone` does not keep.

    Copies that are made with one `storages` share memory where their originals do.
    """
    values = values.detach()
    if not is_plain(values) or not values.numel():
        return values.to(device, dtype, copy=True)
    start, size = 0, values.untyped_storage().nbytes() // values.itemsize
    offset = int(values.storage_offset())
    if size * values.itemsize > WHOLE_STORAGE:
        span = 1 + sum(
            (n - 1) * step for n, step in zip(values.shape, values.stride(), strict=True)
        )
        start = offset - offset % ALIGNMENT
        size = min(size, offset + max(span, values.numel()) + ALIGNMENT) - start
    storages = {} if storages is None else storages
    key = values.untyped_storage().data_ptr(), values.device, values.dtype, start, size
    if key not in storages:
        storages[key] = values.as_strided((size,), (1,), start).to(device, dtype, copy=True)
    memory = storages[key].untyped_storage()
    return storages[key].new_empty(0).set_(memory, offset - start, values.shape, values.stride())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain(values: Tensor) -> bool:
    """An ordinary strided tensor, whose memory holds its values as they are."""
    if type(values) not in (Tensor, torch.nn.Parameter) or values.layout != torch.strided:
        return False
    lazy = values.is_conj() or values.is_neg()
    return not (lazy or values.is_nested or values.is_quantized or values.is_meta)


def overlaps_itself(values: Tensor) -> bool:
    """Whether two of its values may share memory, as after `expand`."""
    reach = 0
    for step, size in sorted(zip(values.stride(), values.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False
