"""The kernel packages' releases: download them, find them in a folder, and unpack them."""

import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from helpers.publish.archives import extract
from helpers.publish.workstation import pip
from helpers.runtime.errors import InputError
from helpers.runtime.files import scratch_beside

SOURCE_RELEASES = ("mamba-ssm", "causal-conv1d", "flash-attn")  # any other comes as a wheel


def download(pins: Mapping[str, str], folder: Path) -> dict[str, Path]:
    """Each package's file. Only those that the folder lacks are downloaded."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, version in pins.items():
        if _file(name, version, folder) is None:
            print(f"downloading {name} {version}", flush=True)
            kind = "--no-binary" if name in SOURCE_RELEASES else "--only-binary"
            with scratch_beside(folder / name) as scratch:  # so that none is half there
                pip.run("download", "-q", kind, name, "-d", scratch, f"{name}=={version}")
                for file in scratch.iterdir():
                    file.rename(folder / file.name)
    return find(pins, folder)


def find(pins: Mapping[str, str], folder: Path) -> dict[str, Path]:
    """Each package's file in a folder that was filled beforehand."""
    files = {name: _file(name, version, folder) for name, version in pins.items()}
    if missing := [f"{name} {pins[name]}" for name, file in files.items() if file is None]:
        raise InputError(
            f"{folder} lacks {', '.join(missing)}; `casebook kernels --download DIR` fetches them"
        )
    return {name: file for name, file in files.items() if file}


def unpack(archive: Path, into: Path) -> Path:
    """The archive's top folder. One that is already there is kept, with what was built in it."""
    target = into / archive.name.removesuffix(".tar.gz")
    if not target.is_dir():
        into.mkdir(parents=True, exist_ok=True)
        with scratch_beside(target) as scratch:
            try:
                with tarfile.open(archive) as opened:
                    extract(opened, opened, str(scratch))
                (top,) = scratch.iterdir()
            except (tarfile.TarError, EOFError, zlib.error, ValueError) as error:
                raise InputError(
                    f"{archive}: not a whole source release; delete it and download it again"
                ) from error
            top.rename(target)
    return target


def _file(name: str, version: str, folder: Path) -> Path | None:
    ending = ".tar.gz" if name in SOURCE_RELEASES else "-*.whl"
    return next(folder.glob(f"{name.replace('-', '[-_]')}-{version}{ending}"), None)
