"""One safetensors file: its header, and any tensor or part of one.

The safetensors library has the last word on whether a file is valid, but reports most damage as one
error, so the header is parsed here too. The bytes are read here because its `pread` backend (0.8)
loads a whole tensor for any slice of it, and parses the header again each time that it is opened.
"""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Shaped
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from helpers.checkpoints.files import GGUF, JSON_LIMIT, PICKLE, open_file, parse_object
from helpers.runtime.errors import InputError

DTYPES = {
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
PLAIN_DTYPES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32", "F64": "fp64"}
SIGNATURES = {b"GGUF": GGUF, b"PK\x03\x04": PICKLE, b"\x80\x02\x8a\x0a": PICKLE}


class Entry(NamedTuple):
    """Where a tensor is stored. `dtype` is safetensors' name for it, such as "BF16"."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int
    note: str = ""  # what the header's metadata says about it: torchao describes its packing there

    def read(self) -> Shaped[Tensor, "..."]:
        """Return the whole tensor, on the CPU."""
        return self.read_flat(0, math.prod(self.shape)).reshape(self.shape)

    def read_flat(self, start: int, count: int) -> Shaped[Tensor, " values"]:
        """Return up to `count` values of the flattened tensor, from index `start` on."""
        if self.dtype not in DTYPES:
            raise InputError(f"{self.path}: {self.name} has the unknown dtype {self.dtype}")
        dtype = DTYPES[self.dtype]
        if self.start == self.end:
            return torch.empty(0, dtype=dtype, device="cpu")
        data = self.raw(start * dtype.itemsize, count * dtype.itemsize)
        return torch.from_numpy(data).view(dtype)

    def raw(self, offset: int, size: int) -> NDArray[np.uint8]:
        """Return up to `size` of the tensor's bytes, from `offset` on."""
        data = np.empty(min(size, self.end - self.start - offset), np.uint8)
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.start + offset)
            rest = data.data
            while rest:
                if not (count := file.readinto(rest)):
                    raise InputError(f"{self.path}: truncated inside {self.name}")
                rest = rest[count:]
        return data


def read_header(path: Path) -> dict[str, Entry]:
    """Return the file's tensors by name, if safetensors would open it. No tensor is read."""
    with open_file(path) as file:
        size, lead = path.stat().st_size, file.read(9)
        length = int.from_bytes(lead[:8], "little")
        if lead[:4] in SIGNATURES and 8 + length > min(size, JSON_LIMIT):
            raise InputError(f"{path}: is {SIGNATURES[lead[:4]]}")
        if size < 8:
            raise InputError(f"{path}: truncated: it has only {size} bytes")
        if length > JSON_LIMIT:
            doubt = "" if lead[8:] == b"{" else "; it may not be a safetensors file"
            limit = f"past the limit of {JSON_LIMIT:,}"
            raise InputError(f"{path}: its header claims {length:,} bytes, {limit}{doubt}")
        if 8 + length > size:
            raise InputError(f"{path}: truncated inside its header")
        file.seek(8)
        header = parse_object(file.read(length), f"{path}: header")
    metadata = header.pop("__metadata__", None)
    entries = {name: _entry(path, name, fields, 8 + length) for name, fields in header.items()}
    if isinstance(metadata, dict):
        for name in [name for name in entries if name.endswith("_qdata")]:
            note = metadata.get(re.sub(r"\._(\w+)_qdata$", r".\1", name), "")
            entries[name] = entries[name]._replace(note=str(note))
    reached = 8 + length
    for entry in sorted(entries.values(), key=lambda entry: (entry.start, entry.end)):
        if entry.start < reached:
            raise InputError(f"{path}: malformed header: {entry.name} overlaps another tensor")
        if entry.start > reached:
            raise InputError(f"{path}: malformed header: there is a gap before {entry.name}")
        reached = entry.end
    if reached > size:
        raise InputError(f"{path}: truncated: it has {size:,} bytes of {reached:,}")
    if reached < size:
        raise InputError(f"{path}: has {size - reached:,} bytes after its last tensor")
    try:
        with safe_open(path, "numpy", backend="pread"):
            return entries
    except SafetensorError as error:
        raise InputError(f"{path}: safetensors refuses it: {error}") from error


def may_hold(path: Path, prefixes: tuple[str, ...]) -> bool:
    """Return False if no tensor's name has one of these prefixes, without parsing the header."""
    with open_file(path) as file:
        text = file.read(min(int.from_bytes(file.read(8), "little"), JSON_LIMIT))
    spellings = [json.dumps(prefix, ensure_ascii=False)[:-1] for prefix in prefixes]
    return any(one.encode(errors="replace") in text for one in (*spellings, "\\u", "\\/"))


def _entry(path: Path, name: str, fields: Any, data: int) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if len(
            shape
        ) <= 32 and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, end)):
            if dtype == "F4" and shape and shape[-1] % 2 == 0:  # read as bytes of two codes
                dtype, shape = "U8", [*shape[:-1], shape[-1] // 2]
            known = dtype in DTYPES
            if start > end or (known and math.prod(shape) * DTYPES[dtype].itemsize != end - start):
                raise InputError(f"{path}: malformed header: {name}'s size does not fit its shape")
            return Entry(path, name, dtype, tuple(shape), data + start, data + end)
    raise InputError(f"{path}: malformed header: {name} lacks a valid dtype, shape or offsets")
