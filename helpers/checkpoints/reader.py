"""A safetensors checkpoint, in one file or many, read only as far as it is asked for."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor

from helpers.checkpoints.files import read_json
from helpers.checkpoints.shards import Entry, read_header
from helpers.errors import InputError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


class Checkpoint(Mapping[str, Tensor]):
    """Tensors by name, from a folder, a safetensors file or an index file.

    With an index, a shard is opened only when one of its tensors is asked for.

    Attributes:
        folder: The folder that holds the files.
        index: The index file, or None.
        weight_map: The file name of each tensor.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser()
        self.is_folder = path.is_dir()
        self.folder = path if self.is_folder else path.parent
        self._headers: dict[str, dict[str, Entry]] = {}
        files = _find_files(path) if self.is_folder else [path]
        self.index = files[0] if files[0].suffix == ".json" else None
        self.weight_map = read_index(self.index) if self.index else self._scan(files)

    def __getitem__(self, name: str) -> Tensor:
        return self.entry(name).read()

    def __contains__(self, name: object) -> bool:
        return name in self.weight_map

    def __iter__(self) -> Iterator[str]:
        return iter(self.weight_map)

    def __len__(self) -> int:
        return len(self.weight_map)

    @cached_property
    def config(self) -> dict[str, Any]:
        """`config.json`, or nothing if the folder has none."""
        path = self.folder / "config.json"
        return read_json(path) if os.path.lexists(path) else {}

    def header(self, shard: str) -> dict[str, Entry]:
        if shard not in self._headers:
            self._headers[shard] = read_header(self.folder / shard)
        return self._headers[shard]

    def entry(self, name: str) -> Entry:
        """A tensor's dtype, shape and place, without its values."""
        shard = self.weight_map[name]
        if name not in self.header(shard):
            raise InputError(f"{self.folder / shard}: lacks {name}, which the index places there")
        return self.header(shard)[name]

    def _scan(self, files: list[Path]) -> dict[str, str]:
        found: dict[str, str] = {}
        for file in files:
            for name in self.header(file.name):
                if found.setdefault(name, file.name) != file.name:
                    raise InputError(f"{file}: holds {name}, as {found[name]} does, with no index")
        return found


def read_index(path: Path) -> dict[str, str]:
    """The file name of each tensor. No name may lead out of the index's folder."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(s) is str for s in weight_map.values()):
        raise InputError(f"{path}: malformed index: it needs a weight_map of file names")
    for shard in set(weight_map.values()):
        if shard.startswith("/") or ".." in PurePosixPath(shard).parts or "\0" in shard:
            raise InputError(f"{path}: malformed index: {shard!r} is outside its folder")
    return weight_map


def _find_files(folder: Path) -> list[Path]:
    """The index, or else the safetensors files. Hidden files, such as macOS's, do not count."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    if INDEX in indexes or (len(indexes) == 1 and SINGLE not in names):
        return [folder / (INDEX if INDEX in indexes else indexes[0])]
    if SINGLE in names:
        return [folder / SINGLE]
    if shards := [folder / name for name in names if name.endswith(".safetensors")]:
        return shards
    hint = "; name one of the folders in snapshots/" if "snapshots" in names else ""
    raise InputError(f"{folder}: holds no safetensors file{hint}")
