"""Download, unpack and install the kernel packages' releases with this Python's pip."""

import os
import sys
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from helpers.publish.project import extract
from helpers.runtime import machine
from helpers.runtime.errors import Failure, InputError
from helpers.runtime.files import scratch_beside
from helpers.runtime.process import run_captured, run_streamed

# pip's cache knows a wheel by its source alone, so it would hand back one that was built for
# another torch, or with no extension at all.
ALONE = ("--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check")
PREFIXES = ("MAMBA", "CAUSAL_CONV1D", "FLASH_ATTENTION")
# Without this, each package first asks its makers' site for a wheel, and fails with no network.
FROM_SOURCE = {f"{p}_FORCE_BUILD": "TRUE" for p in PREFIXES}
WITHOUT_CUDA = FROM_SOURCE | {f"{p}_SKIP_CUDA_BUILD": "TRUE" for p in PREFIXES}
WITH_CUDA = {f"{p}_SKIP_CUDA_BUILD": "FALSE" for p in PREFIXES}

SOURCE_RELEASES = ("mamba-ssm", "causal-conv1d", "flash-attn")  # any other comes as a wheel


def pip_command(action: str, *arguments: str | Path) -> list[str]:
    return [sys.executable, "-m", "pip", action, *ALONE, *map(str, arguments)]


def pip_environment(settings: Mapping[str, str]) -> dict[str, str]:
    """Return the settings, and a path that has ninja even if no environment is activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return {**os.environ, "PATH": path, **settings}


def run_pip(
    action: str, *arguments: str | Path, settings: Mapping[str, str] = WITHOUT_CUDA
) -> None:
    if run_streamed(pip_command(action, *arguments), pip_environment(settings)):
        raise Failure(f"pip could not {action} {Path(arguments[-1]).name}; its message is above")


def pip_install(
    *files: Path, settings: Mapping[str, str] = WITHOUT_CUDA, loud: bool = False
) -> None:
    """Install from files, even over the same version, which may be another kind of build."""
    options = "-v" if loud else "-q", "--no-index", "--force-reinstall"
    run_pip("install", *options, *(file.absolute() for file in files), settings=settings)


def has_full_build(package: str, version: str, extension: str) -> bool:
    """Return whether the package's own build is installed and loads. A quick one is X+quick."""
    return machine.version(package) == version and not load_error(extension)


def load_error(extension: str) -> str:
    """Return why a new Python cannot load this extension after torch. Empty if it can."""
    ended = run_captured([sys.executable, "-c", f"import torch, {extension}"])
    if ended.status == 0:
        return ""
    return (ended.stderr.splitlines() or [f"Python ended: {ended}"])[-1]


def download_sources(pins: Mapping[str, str], folder: Path) -> dict[str, Path]:
    """Return each package's file. Only those that the folder lacks are downloaded."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, version in pins.items():
        if _file(name, version, folder) is None:
            print(f"downloading {name} {version}", flush=True)
            kind = "--no-binary" if name in SOURCE_RELEASES else "--only-binary"
            with scratch_beside(folder / name) as scratch:  # so that none is half there
                run_pip("download", "-q", kind, name, "-d", scratch, f"{name}=={version}")
                for file in scratch.iterdir():
                    file.rename(folder / file.name)
    return find_sources(pins, folder)


def find_sources(pins: Mapping[str, str], folder: Path) -> dict[str, Path]:
    """Return each package's file in a folder that was filled beforehand."""
    files = {name: _file(name, version, folder) for name, version in pins.items()}
    if missing := [f"{name} {pins[name]}" for name, file in files.items() if file is None]:
        raise InputError(
            f"{folder} lacks {', '.join(missing)}; `casebook kernels --download DIR` fetches them"
        )
    return {name: file for name, file in files.items() if file}


def unpack(archive: Path, into: Path) -> Path:
    """Unpack an archive, and return its top folder. An earlier one is kept, with its builds."""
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
