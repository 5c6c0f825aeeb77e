"""Read a dump of tensors, whatever saved it, without running anything in it."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from helpers.checkpoints.files import open_file
from helpers.checkpoints.safe_pickle import Refused, load_allowing
from helpers.checkpoints.shards import read_header
from helpers.numerics.nested import is_numeric
from helpers.numerics.tensors import as_tensor
from helpers.runtime.errors import InputError

MOST_ENTRIES = 1_000_000
# What a .pt file may name beyond torch's own safe list: NumPy's arrays of numbers.
NUMPY_TYPES = [
    bytes,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFD"},
    *(
        (value.__reduce__()[0], f"numpy.{core}.multiarray.{name}")
        for value, name in [(np.zeros(1), "_reconstruct"), (np.float32(0), "scalar")]
        for core in ("core", "_core")
    ),
]


class Dump:
    """A safetensors, .npy, .npz or .pt file. Its first bytes say which; its name does not matter.

    Nested keys are joined with dots. A lone tensor with no name has the key "".

    Attributes:
        others: The keys of entries that are not numbers, such as text.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.others: list[str] = []
        self._readers: dict[str, Callable[[], Any]] = {}
        with self._naming_the_file():
            self._open()
        if not self._readers:
            raise InputError(f"{path}: holds no tensors")

    @property
    def keys(self) -> list[str]:
        return list(self._readers)

    def read(self, key: str) -> Tensor:
        with self._naming_the_file(f"{key}: " if key else ""):
            value = self._readers[key]()
            if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
                raise ValueError(f"its NumPy dtype {value.dtype} is not a kind of number")
            return as_tensor(value)

    def _open(self) -> None:
        with open_file(self.path) as file:
            lead = file.read(9)
        if lead.startswith(b"\x93NUMPY"):
            self._readers[""] = partial(np.asarray, np.load(self.path, mmap_mode="c"))
        elif lead[8:] == b"{" and not lead.startswith(b"PK\x03\x04"):
            self._readers = {key: entry.read for key, entry in read_header(self.path).items()}
        elif lead.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            self._open_archive()
        elif lead.startswith(b"\x80"):
            self._open_pickle()
        else:
            raise ValueError(
                "it is not a safetensors, .npy, .npz or .pt file" if lead else "it is empty"
            )

    def _open_archive(self) -> None:
        if not zipfile.is_zipfile(self.path):
            raise ValueError("it is a truncated zip archive")
        with zipfile.ZipFile(self.path) as archive:
            names = archive.namelist()
        if any(name.endswith("/constants.pkl") for name in names):
            raise ValueError("it is a TorchScript program; save its state_dict()")
        if any(name.endswith("/data.pkl") for name in names):
            self._open_pickle()
            return
        arrays = np.load(self.path, allow_pickle=False)
        for name in names:
            if name.endswith(".npy") and not _holds_text(arrays.zip, name):
                self._readers[name.removesuffix(".npy")] = partial(arrays.__getitem__, name)
            else:
                self.others.append(name.removesuffix(".npy"))

    def _open_pickle(self) -> None:
        contents = load_allowing(self.path, NUMPY_TYPES)
        entries = list(islice(_entries(contents), MOST_ENTRIES + 1))
        if len(entries) > MOST_ENTRIES:
            raise ValueError(f"it has more entries than the limit of {MOST_ENTRIES:,}")
        for key, value in entries:
            if key in self._readers:
                raise ValueError(f"two of its entries are both called {key}")
            if _is_numeric(value):
                self._readers[key] = partial(lambda kept: kept, value)
            elif value is not None:
                self.others.append(key)

    @contextmanager
    def _naming_the_file(self, where: str = "") -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except InputError:
            raise
        except Exception as error:  # a damaged file can make its reader raise anything
            raise InputError(f"{self.path}: {where}cannot be read: {_cause(error)}") from error


def _entries(value: Any, *key: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple) and value and not _is_numeric(value):
        for name, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _entries(part, *key, name)
    else:
        yield ".".join(map(str, key)), value


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_numeric(value)  # `read` refuses other arrays


def _holds_text(archive: zipfile.ZipFile, name: str) -> bool:
    """Judged from the array's header alone."""
    with archive.open(name) as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        return bool(read(member)[2].kind in "SU")


def _cause(error: Exception) -> str:
    """One short line, without a library's advice to turn its safety check off."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    text = str(error).rpartition("WeightsUnpickler error:")[2].strip()
    if "mmap length" in text or isinstance(error, EOFError):
        return "it is truncated"
    if named := re.search(r"GLOBAL (\S+)", text):
        return str(Refused([named[1]]))
    if "Python objects" in text or "allow_pickle" in text:
        return "it holds pickled Python objects, which could run code"
    if "weights_only" in text.partition("\n")[0]:
        return "its pickle is damaged, or holds more than tensors"
    return (text.splitlines() or [type(error).__name__])[0].partition(". Please")[0][:300]
