"""Open the files of a checkpoint, and say in one line what is wrong with a bad one."""

import json
from pathlib import Path
from typing import Any, BinaryIO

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
    """A JSON object, in any Unicode encoding, with or without a byte-order mark."""
    with open_file(path) as file:
        if (size := path.stat().st_size) > JSON_LIMIT:
            raise InputError(f"{path}: has {size:,} bytes, past the limit of {JSON_LIMIT:,}")
        return parse_object(file.read(), str(path))


def parse_object(text: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InputError(f"{what}: malformed JSON: {error}") from error
    except RecursionError as error:
        raise InputError(f"{what}: malformed JSON: it is nested too deeply") from error
    if not isinstance(value, dict):
        raise InputError(f"{what}: malformed JSON: it is not an object")
    return value
