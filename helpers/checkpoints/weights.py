"""One module's weight from a checkpoint, decoded or still packed."""

import difflib
import os

import torch
from jaxtyping import Float32
from torch import Tensor

from helpers.checkpoints import fp4
from helpers.checkpoints.declared import read_rules
from helpers.checkpoints.formats import PLAIN, Stored, group_by_module, identify, packed_shape
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.scales import bad_values
from helpers.checkpoints.shards import Entry
from helpers.errors import InputError


def load_weight(
    checkpoint_dir: str | os.PathLike[str] | Checkpoint, module: str
) -> Float32[Tensor, "..."]:
    """The weight of `module`, decoded to float32. Only that module's tensors are read.

    It takes NVFP4, MXFP4, FP8 and plain weights. Another format or a bad scale is an error.
    """
    if not isinstance(checkpoint_dir, Checkpoint):
        checkpoint_dir = Checkpoint(checkpoint_dir)
    return decoded(find_module(checkpoint_dir, module))


def find_module(checkpoint: Checkpoint, module: str) -> Stored:
    """How `module` is stored, once it is known to be sound and in a format that can be decoded."""
    module = module.removesuffix(".weight")
    names = group_by_module(name for name in checkpoint if name.startswith(module)).get(module)
    if names is None:
        close = difflib.get_close_matches(module, list(group_by_module(checkpoint))[:2000], n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise InputError(f"{checkpoint.folder}: has no module {module!r}{hint}")
    parts = {role: checkpoint.entry(name) for role, name in names.items()}
    stored = identify(parts, read_rules(checkpoint)(module))
    where = f"{checkpoint.folder}: {module}"
    of_weight = {role: e for role, e in parts.items() if role in ("weight", "scale", "global")}
    for problem in stored.problems or bad_values(stored._replace(parts=of_weight)):
        raise InputError(f"{where}: {problem.message}")
    shifted = "zero_point" in parts and parts["zero_point"].read().float().any()
    if stored.format == "unknown" or shifted:
        found = ", ".join(f"{e.name.removeprefix(module)[1:]} is {e.dtype}" for e in parts.values())
        raise InputError(f"{where}: unknown format: {found}")
    return stored


def decoded(stored: Stored) -> Float32[Tensor, "..."]:
    weight = stored.parts["weight"].read()
    if stored.format in PLAIN.values():
        return weight.float()
    if stored.format in ("nvfp4", "mxfp4"):
        codes = weight.view(torch.uint8).reshape(packed_shape(stored.parts["weight"]))
        return fp4.decode(codes, scales_of(stored) * _global_scale(stored))
    return _scaled_fp8(weight, stored)


def as_nvfp4(stored: Stored) -> fp4.NVFP4:
    """An NVFP4 module's tensors, still packed, with a global scale that multiplies."""
    if stored.format != "nvfp4":
        raise InputError(f"{stored.parts['weight'].name} is {stored.format}, not nvfp4")
    codes, scales = stored.parts["weight"].read(), stored.parts["scale"].read()
    overall = _global_scale(stored).squeeze()
    return fp4.NVFP4(codes.view(torch.uint8), scales.view(torch.float8_e4m3fn), overall)


def scales_of(stored: Stored) -> Float32[Tensor, "..."]:
    """The module's own scales as numbers. Bytes are E4M3 in NVFP4, and exponents elsewhere."""
    scales = stored.parts["scale"].read()
    if scales.dtype == torch.uint8:
        nvfp4 = stored.format == "nvfp4"
        scales = scales.view(torch.float8_e4m3fn if nvfp4 else torch.float8_e8m0fnu)
    if scales.itemsize == 1:  # a table is several times faster than torch's conversion
        table = torch.arange(256, dtype=torch.uint8).view(scales.dtype).float()
        return table.index_select(0, scales.view(torch.uint8).flatten().int()).view(scales.shape)
    return scales.float()


def multiplier(entry: Entry) -> Float32[Tensor, "..."]:
    """A global or input scale, as a factor. compressed-tensors stores their reciprocals."""
    value = entry.read().float()
    return 1 / value if entry.name.endswith("_global_scale") else value


def _global_scale(stored: Stored) -> Float32[Tensor, "*stack 1 1"]:
    if stored.format != "nvfp4" or "global" not in stored.parts:
        return torch.ones(1, 1, dtype=torch.float32)
    value = multiplier(stored.parts["global"])
    stack = stored.parts["scale"].shape[:-2] if value.numel() > 1 else ()
    return value.reshape(*stack, 1, 1)


def _scaled_fp8(weight: Tensor, stored: Stored) -> Float32[Tensor, "*stack rows columns"]:
    values, scales = weight.float(), scales_of(stored)
    if scales.numel() == 1 or values.numel() == 0:
        return values.mul_(scales.sum())
    assert stored.block is not None
    (*stack, rows, columns), (height, width) = values.shape, stored.block
    scales = scales.reshape(*stack, -(-rows // height), -1)[..., torch.arange(rows) // height, :]
    for block, start in enumerate(range(0, columns, width)):
        values[..., start : start + width] *= scales[..., block, None]
    return values
