"""Open untrusted files: run nothing in them, and say in one line what is wrong with a bad one."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from helpers.runtime.errors import InputError

JSON_LIMIT = 100_000_000  # bytes, for a header, an index or a config; safetensors' own limit
GGUF = "a GGUF file, which is not read; use the safetensors release of the model"
PICKLE = "a PyTorch pickle, which is not read; save it again as safetensors"


def open_file(path: Path) -> BinaryIO:
    """Open a regular file, through any symbolic link, that is not a Git LFS pointer."""
    if not path.is_file():
        broken = "is a symbolic link to a missing file" if path.is_symlink() else "does not exist"
        raise InputError(f"{path}: {'is not a regular file' if path.exists() else broken}")
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if b"version https://git-lfs" in file.read(32):
        file.close()
        raise InputError(f"{path}: is a Git LFS pointer, not the file itself; run `git lfs pull`")
    file.seek(0)
    return file


def read_json(path: Path) -> dict[str, Any]:
    """Return a JSON object, in any Unicode encoding, with or without a byte-order mark."""
    with open_file(path) as file:
        if (size := path.stat().st_size) > JSON_LIMIT:
            raise InputError(f"{path}: has {size:,} bytes, past the limit of {JSON_LIMIT:,}")
        return parse_object(file.read(), str(path))


def parse_object(text: bytes, what: str) -> dict[str, Any]:
    """Return the JSON object in `text`. An error names it as `what`."""
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InputError(f"{what}: malformed JSON: {error}") from error
    except RecursionError as error:
        raise InputError(f"{what}: malformed JSON: it is nested too deeply") from error
    if not isinstance(value, dict):
        raise InputError(f"{what}: malformed JSON: it is not an object")
    return value


class Refused(ValueError):
    """The file names functions or classes that are not allowed."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = ", ".join(sorted(names))
        super().__init__(f"loading it could run code, as it names {self.names}; save tensors only")


def load_allowing(path: Path, allowed: Sequence[Any]) -> Any:
    """Load a file of `torch.save` without running anything. Its tensors are mapped, if possible.

    `allowed` adds to torch's own list of harmless types, in the form that `safe_globals` takes.
    """
    with path.open("rb") as file, torch.serialization.safe_globals(list(allowed)):
        zipped = file.read(2) == b"PK" and zipfile.is_zipfile(path)
        if zipped and (unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path)):
            raise Refused(unsafe)
        if zipped and path.suffix != ".safetensors":  # torch would hand that name to another loader
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        file.seek(0)
        return torch.load(file, "cpu", weights_only=True)
