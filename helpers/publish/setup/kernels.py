"""Compile the CUDA packages: in full, or quickly, with only the kernels that chapters use."""

import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil
import torch

from helpers.publish.setup import recipes
from helpers.publish.setup.packages import (
    SOURCE_RELEASES,
    WITH_CUDA,
    has_full_build,
    load_error,
    pip_command,
    pip_environment,
    pip_install,
    unpack,
)
from helpers.publish.setup.recipes import Recipe
from helpers.runtime import machine
from helpers.runtime.errors import Failure, InputError
from helpers.runtime.process import kill_tree, run_captured

EXTENSIONS = machine.EXTENSIONS | {"mamba-ssm": "selective_scan_cuda"}
FUSED = "fused-dense-lib"  # a part of flash-attn's source, whose own build gives it no version
OLDEST_CAPABILITY = 8.0

ADVICE = "activate the environment from environment.yml, which has it"

SETUP = Path(__file__).with_name("quick_setup.py")
GIB_FOR_A_JOB = 3
QUIET_SECONDS = 30  # the longest time between two lines of progress


def install_quick(
    pins: Mapping[str, str], files: Mapping[str, Path], work: Path, arch: str, jobs: int
) -> None:
    """Compile what the chapters use, for one GPU. A full build that is installed is kept."""
    conv, flash = (unpack(files[name], work) for name in ("causal-conv1d", "flash-attn"))
    for name in ("mamba-ssm", "specforge"):  # the chapters use only their Python and Triton
        _install_plain(name, pins, files)
    if float(arch) < OLDEST_CAPABILITY:
        print(f"nothing to compile: compute capability {arch} is below {OLDEST_CAPABILITY}")
        return
    wanted = [
        (recipes.causal_conv1d(conv), pins["causal-conv1d"]),
        (recipes.fused_dense_lib(flash), pins["flash-attn"]),
        (recipes.flash_attn(flash), pins["flash-attn"]),
    ]
    if builds := [Build(*one) for one in wanted if not _is_full(one[0].name, pins)]:
        print(f"compiling for compute capability {arch}, {jobs} at a time", flush=True)
        pip_install(*compile_wheels(builds, arch, jobs))
        for build in builds:
            _check_loads(build.name)


def install_full(
    pins: Mapping[str, str], files: Mapping[str, Path], work: Path, settings: Mapping[str, str]
) -> None:
    """Install each package's own build, which has every kernel."""
    _install_plain("specforge", pins, files)
    fused = unpack(files["flash-attn"], work) / "csrc" / "fused_dense_lib"
    for name, source in ({n: files[n] for n in SOURCE_RELEASES} | {FUSED: fused}).items():
        if not _is_full(name, pins):
            print(f"building {name} in full", flush=True)
            pip_install(source, settings=WITH_CUDA | dict(settings), loud=True)
            _check_loads(name)


def _check_loads(name: str) -> None:
    if error := load_error(EXTENSIONS[name]):
        raise Failure(f"{name} was built and installed, but does not load: {error}")


def _install_plain(name: str, pins: Mapping[str, str], files: Mapping[str, Path]) -> None:
    if machine.version(name) != pins[name]:
        print(f"installing {name} {pins[name]}", flush=True)
        pip_install(files[name])


def _is_full(name: str, pins: Mapping[str, str]) -> bool:
    if full := has_full_build(name, pins.get(name, "0.0.0"), EXTENSIONS[name]):
        print(f"keeping the full build of {name}", flush=True)
    return full


def check_compilers() -> None:
    from torch.utils.cpp_extension import CUDA_HOME

    if torch.version.cuda is None:
        raise InputError(f"the kernels need a CUDA build of torch, not this one; {ADVICE}")
    nvcc = Path(CUDA_HOME or os.devnull, "bin", "nvcc")
    if not nvcc.is_file():
        raise InputError(f"nvcc, the CUDA compiler, is not on the path or in CUDA_HOME; {ADVICE}")
    banner = run_captured([nvcc, "--version"]).stdout
    major = torch.version.cuda.partition(".")[0]
    if not re.search(rf"release {major}\.", banner):
        raise InputError(f"torch needs the compiler of CUDA {major}, and {nvcc} is not; {ADVICE}")
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        raise InputError(f"there is no C++ compiler; {ADVICE}")


def gpu_capability() -> str:
    """Return the compute capability of the GPU that the chapters will use, such as "9.0"."""
    if not torch.cuda.is_available():
        raise InputError("torch sees no GPU to build for; name one with --arch, such as 9.0")
    return "{}.{}".format(*torch.cuda.get_device_capability())


def default_jobs() -> int:
    """Return how many compilers the cores and the free memory allow."""
    fitting = psutil.virtual_memory().available // (GIB_FOR_A_JOB * 2**30)
    return max(1, min(machine.cores(), fitting))


class Build:
    """One recipe's folder, made ready for pip."""

    def __init__(self, recipe: Recipe, version: str) -> None:
        self.name, self.root = recipe.name, recipe.root
        self.log, self.wheels = self.root / "build.log", self.root / "wheels"
        self.sources = recipe.sources + (["left_out.cpp"] if recipe.left_out else [])
        stubs = self.root / "left_out.cpp"
        if not stubs.exists() or stubs.read_text() != recipe.left_out:  # a new date recompiles it
            stubs.write_text(recipe.left_out)
        more = {"sources": self.sources, "version": f"{version}+quick", "root": None}
        (self.root / "recipe.json").write_text(json.dumps(recipe._asdict() | more))
        shutil.copyfile(SETUP, self.root / "setup.py")
        (self.root / "pyproject.toml").unlink(missing_ok=True)
        shutil.rmtree(self.wheels, ignore_errors=True)

    def start(self, settings: Mapping[str, str]) -> None:
        command = pip_command("wheel", "-v", "--no-index", "-w", self.wheels, self.root)
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command, env=pip_environment(settings), stdout=log, stderr=log
            )

    def state(self) -> str:
        """Return the progress, such as "flash-attn 3/9 files". A failed build raises its errors."""
        status, log = self.process.poll(), self.log.read_text(errors="replace")
        if status:
            lines = log.splitlines()
            errors = [line for line in lines if "error" in line.lower() or "Killed" in line]
            shown = "\n".join(line[:200] for line in (errors[:8] or lines[-8:]))
            raise Failure(
                f"{self.name} did not compile:\n{shown}\nThe whole log is {self.log}. Finished "
                "files are kept. If a compiler was killed, try fewer --jobs."
            )
        if status == 0:
            return f"{self.name} done"
        counts = re.findall(r"(?m)^ *\[(\d+/\d+)\] ", log)  # ninja's, of what was left to do
        return f"{self.name} {counts[-1]} files" if counts else f"{self.name} started"

    def stop(self) -> None:
        if self.process.poll() is None:
            kill_tree(self.process.pid)
            self.process.wait()


def compile_wheels(builds: Sequence[Build], arch: str, jobs: int) -> list[Path]:
    """Build and return the wheels: side by side if each file can have a job, or else in turn."""
    settings = {"TORCH_CUDA_ARCH_LIST": arch, "MAX_JOBS": str(jobs)}
    together = jobs >= sum(len(build.sources) for build in builds)
    began = time.monotonic()
    for group in [builds] if together else [[build] for build in builds]:
        for build in group:
            build.start(settings)
        try:
            _watch(group, began)
        finally:
            for build in group:
                build.stop()
    return [wheel for build in builds for wheel in build.wheels.glob("*.whl")]


def _watch(builds: Sequence[Build], began: float) -> None:
    printed, printed_at = "", began
    while any(build.process.returncode != 0 for build in builds):
        time.sleep(0.5)
        line, now = ", ".join(build.state() for build in builds), time.monotonic()
        if line != printed or now - printed_at >= QUIET_SECONDS:
            print(f"{now - began:4.0f} s  {line}", flush=True)
            printed, printed_at = line, now
