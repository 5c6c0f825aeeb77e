"""Compile recipes into wheels, with progress. ninja keeps each finished file for the next try."""

import json
import re
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from helpers.publish.workstation import pip
from helpers.publish.workstation.recipes import Recipe
from helpers.runtime.errors import Failure

SETUP = Path(__file__).with_name("quick_setup.py")
GIB_FOR_A_JOB = 3
QUIET_SECONDS = 30  # the longest time between two lines of progress


def default_jobs() -> int:
    """As many compilers as the cores and the free memory allow."""
    cores = len(psutil.Process().cpu_affinity() or [0])
    return max(1, min(cores, psutil.virtual_memory().available // (GIB_FOR_A_JOB * 2**30)))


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
        command = pip.command("wheel", "-v", "--no-index", "-w", self.wheels, self.root)
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command, env=pip.environment(settings), stdout=log, stderr=log
            )

    def state(self) -> str:
        """Such as "flash-attn 3/9 files". A build that has failed raises its errors."""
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
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
            self.process.terminate()
            self.process.wait()


def compile_wheels(builds: Sequence[Build], arch: str, jobs: int) -> list[Path]:
    """The packages build side by side if each file can have a job, and otherwise in turn."""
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
    said, said_at = "", began
    while any(build.process.returncode != 0 for build in builds):
        time.sleep(0.5)
        line, now = ", ".join(build.state() for build in builds), time.monotonic()
        if line != said or now - said_at >= QUIET_SECONDS:
            print(f"{now - began:4.0f} s  {line}", flush=True)
            said, said_at = line, now
