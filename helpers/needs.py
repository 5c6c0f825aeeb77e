"""What a step may need of the machine. A need that is not met says why."""

import os
import shutil
import sysconfig
import tempfile
import warnings
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch

from helpers.runtime import machine
from helpers.runtime.gpu import GIB, available, too_old
from helpers.runtime.text import in_short


@dataclass(frozen=True)
class Need:
    """Something that a step needs. It is true if this run has it."""

    name: str
    met: bool

    def __bool__(self) -> bool:
        return bool(self.met)

    def __and__(self, other: "Need") -> "Need":
        missing = [need.name for need in (self, other) if not need]
        names = dict.fromkeys(missing or [self.name, other.name])
        return Need(" and ".join(names), not missing)


def gpu() -> Need:
    """Require that this run is on the GPU. If `start` passed one over, the need says why."""
    return Need(machine.chosen.get("lacks") or "a CUDA GPU", machine.chosen.get("device") == "cuda")


def gpu_memory(gib: float) -> Need:
    """Require that this much more can be allocated on the GPU now."""
    name = f"{gib:.3g} GiB of free GPU memory"
    if machine.chosen.get("device") == "cpu" or not torch.cuda.is_available():
        return Need(name, False)
    free = available() / GIB
    return Need(name if free >= gib else f"{name} (there are {free:.1f})", free >= gib)


def scratch_space(gib: float) -> Need:
    """Require that this much more can be written to the folder for temporary files."""
    free = shutil.disk_usage(tempfile.gettempdir()).free / GIB
    return Need(f"{gib:.3g} GiB of disk for temporary files", free >= gib)


def package(name: str, *modules: str) -> Need:
    """Require an installed package whose `modules`, or else whose top module, really import."""
    if not machine.has(name):
        return Need(name, False)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about optional packages of their own
            for module in modules or [name.replace("-", "_")]:
                import_module(module)
    except Exception as error:
        return Need(f"{name} (importing it gives {in_short(error)})", False)
    return Need(name, True)


def triton_on_gpu() -> Need:
    """Require a GPU that Triton supports, and the C compiler that builds Triton's launchers."""
    if not torch.cuda.is_available():
        return Need("a CUDA GPU", False)
    if newer := too_old():
        return Need(newer, False)
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    met = bool(compiler) and headers.is_file()
    return Need("gcc and Python's headers, for Triton" if not met else "a CUDA GPU", met)
