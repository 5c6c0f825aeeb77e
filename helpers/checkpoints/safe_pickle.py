"""Load a file of `torch.save` without running anything that it names."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch


class Refused(ValueError):
    """The file names functions or classes that are not allowed."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = ", ".join(sorted(names))
        super().__init__(f"loading it could run code, as it names {self.names}; save tensors only")


def load_allowing(path: Path, allowed: Sequence[Any]) -> Any:
    """The file's contents. Its tensors are mapped from the disk where the format permits.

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
