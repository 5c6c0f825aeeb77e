"""A safetensors checkpoint, in one file or many, read only as far as it is asked for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from helpers.checkpoints.files import read_json
from helpers.checkpoints.shards import Entry, may_hold, read_header
from helpers.checkpoints.weight_files import INDEX, SINGLE, choose, read_index
from helpers.runtime.errors import InputError


class Checkpoint(Mapping[str, Tensor]):
    """Tensors by name, from a folder, a safetensors file or an index file.

    In a folder it reads the files that `from_pretrained` reads. A shard that is absent or damaged
    is an error only when one of its tensors is asked for.

    Attributes:
        folder: The folder that holds the files.
        index: The index file that is followed, or None.
        weight_map: The file name of each tensor, as the index has it.
        shards: The files in the order of loading. Of two copies of a tensor, the later counts.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser()
        self.is_folder = path.is_dir()
        self.folder = path if self.is_folder else path.parent
        self._headers: dict[str, dict[str, Entry]] = {}
        files = choose(path, self.config) if self.is_folder else [path.name]
        single_first = self.is_folder and files == [SINGLE]
        if single_first and self._indexes_single():
            files = [INDEX]
        self.index = self.folder / files[0] if files[0].endswith(".json") else None
        self.weight_map = read_index(self.index) if self.index else self._scan(files)
        shards = set(self.weight_map.values() if self.index else files)
        self.shards = sorted(shards, key=lambda name: (single_first and name == SINGLE, name))

    def __getitem__(self, name: str) -> Tensor:
        return self.entry(name).read()

    def __contains__(self, name: object) -> bool:
        return name in self.weight_map or name in self.entries

    def __iter__(self) -> Iterator[str]:
        yield from self.weight_map
        yield from (name for name in self.entries if name not in self.weight_map)

    def __len__(self) -> int:
        return len(self.weight_map.keys() | self.entries.keys())

    @cached_property
    def config(self) -> dict[str, Any]:
        """`config.json`, or nothing if the folder has none."""
        path = self.folder / "config.json"
        return read_json(path) if os.path.lexists(path) else {}

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The tensors of every shard that can be read. A loader takes only files from the index."""
        found: dict[str, Entry] = {}
        for shard in self.shards:
            with suppress(InputError):
                found |= self.header(shard)
        return found

    def header(self, shard: str) -> dict[str, Entry]:
        if shard not in self._headers:
            self._headers[shard] = read_header(self.folder / shard)
        return self._headers[shard]

    def entry(self, name: str) -> Entry:
        """A tensor's dtype, shape and place, without its values."""
        return self.pick(self.entries, name)

    def starting(self, starts: tuple[str, ...]) -> dict[str, Entry]:
        """The part of `entries` whose names start in one of these ways, from fewer headers."""
        found: dict[str, Entry] = {}
        for shard in self.shards:
            with suppress(InputError):
                if may_hold(self.folder / shard, starts):
                    found |= {n: e for n, e in self.header(shard).items() if n.startswith(starts)}
        return found

    def pick(self, entries: Mapping[str, Entry], name: str) -> Entry:
        """One of `entries`. If the index promises it and it is not there, the error says why."""
        if shard := self.weight_map.get(name):
            self.header(shard)  # if it cannot be read, a stray copy elsewhere is no substitute
            if name not in entries:
                path = self.folder / shard
                raise InputError(f"{path}: lacks {name}, which the index places there")
        return entries[name]

    def _indexes_single(self) -> bool:
        """Whether the index describes model.safetensors, and so is no other set of weights."""
        with suppress(InputError):
            return SINGLE in read_index(self.folder / INDEX).values()
        return False

    def _scan(self, files: list[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for file in files:
            for name in self.header(file):
                if found.setdefault(name, file) != file:
                    raise InputError(
                        f"{self.folder / file}: holds {name}, as {found[name]} does, with no "
                        "index; name the file to read"
                    )
        return found
