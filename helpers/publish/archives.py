"""Unpack a downloaded archive without letting it write outside its folder."""

import tarfile
from collections.abc import Iterable
from pathlib import PurePosixPath


def extract(archive: tarfile.TarFile, members: Iterable[tarfile.TarInfo], folder: str) -> None:
    if hasattr(tarfile, "data_filter"):
        return archive.extractall(folder, members, filter="data")
    # Python has that filter from 3.11.4 on, and Debian 12 has 3.11.2. There, links are left out.
    for member in members:
        path = PurePosixPath(member.name)
        if path.is_absolute() or ".." in path.parts:
            raise tarfile.TarError(f"{member.name} lies outside the archive's folder")
        if member.isfile():
            archive.extract(member, folder, set_attrs=False)
    return None
