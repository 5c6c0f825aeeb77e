"""Run this Python's pip, and see what it has installed."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from helpers.runtime import machine
from helpers.runtime.errors import Failure

# pip's cache knows a wheel by its source alone, so it would hand back one that was built for
# another torch, or with no extension at all.
ALONE = ("--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check")
PREFIXES = ("MAMBA", "CAUSAL_CONV1D", "FLASH_ATTENTION")
# Without this, each package first asks its makers' site for a wheel, and fails with no network.
FROM_SOURCE = {f"{p}_FORCE_BUILD": "TRUE" for p in PREFIXES}
WITHOUT_CUDA = FROM_SOURCE | {f"{p}_SKIP_CUDA_BUILD": "TRUE" for p in PREFIXES}
WITH_CUDA = {f"{p}_SKIP_CUDA_BUILD": "FALSE" for p in PREFIXES}


def command(action: str, *arguments: str | Path) -> list[str]:
    return [sys.executable, "-m", "pip", action, *ALONE, *map(str, arguments)]


def environment(settings: Mapping[str, str]) -> dict[str, str]:
    """The settings, and a path on which ninja is found though no environment is activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return {**os.environ, "PATH": path, **settings}


def run(action: str, *arguments: str | Path, settings: Mapping[str, str] = WITHOUT_CUDA) -> None:
    if subprocess.run(command(action, *arguments), env=environment(settings)).returncode:
        raise Failure(f"pip could not {action} {Path(arguments[-1]).name}; its message is above")


def install(*files: Path, settings: Mapping[str, str] = WITHOUT_CUDA, loud: bool = False) -> None:
    """Install from files, even over the same version, which may be another kind of build."""
    options = "-v" if loud else "-q", "--no-index", "--force-reinstall"
    run("install", *options, *(file.absolute() for file in files), settings=settings)


def has_full_build(package: str, version: str, extension: str) -> bool:
    """Whether the package's own build is installed, and works. A quick one's version has +quick."""
    return machine.version(package) == version and not load_error(extension)


def load_error(extension: str) -> str:
    """Why a new Python cannot load this extension after torch. Empty if it can."""
    check = [sys.executable, "-c", f"import torch, {extension}"]
    done = subprocess.run(check, capture_output=True, text=True, errors="replace")
    lines = done.stderr.splitlines() or [f"Python ended with status {done.returncode}"]
    return lines[-1] if done.returncode else ""
