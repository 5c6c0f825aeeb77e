"""What this machine can run, what it lacks, and how to get it."""

import json
import os
import platform
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from helpers.publish.notebooks import code_cells, python_of, tags
from helpers.publish.project import Project
from helpers.publish.run.kernel import importing
from helpers.runtime import machine
from helpers.runtime.process import Ended, run_captured
from helpers.runtime.text import one_line

PROBE, PROBE_SECONDS = Path(__file__).with_name("probe.py"), 300
QUICK = "make quick-kernels"
WORKSTATION = f"conda env create -f environment.yml && conda activate kernel-casebook && {QUICK}"
PIP = "pip install --no-build-isolation --no-cache-dir"
MAMBA_FOR_CPU = (
    f"MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE {PIP} --no-deps mamba-ssm==2.3.2.post1"
)
INSTALL = {
    **dict.fromkeys(machine.EXTENSIONS, QUICK),
    "jupyter-book": "pip install jupyter-book==1.0.4.post1",
    "mamba-ssm": MAMBA_FOR_CPU,  # and for a GPU: the chapters use only its Triton kernels
    "specforge": "pip install --no-deps specforge==0.2.0",
}
TOOLS = {"jupyter-book": "casebook build", "jupyterlab": "make lab"}
PROGRAMS = {
    "npm": ("pages that load nothing from a CDN", "sudo apt-get install npm"),
    "chromium": ("the browser tests", "sudo apt-get install chromium"),
}


def examine(
    project: Project, tell: Callable[[str], None] = lambda line: None
) -> tuple[list[str], bool]:
    """Return the report's lines, and whether every case can run here at some size.

    Each case takes some seconds, so `tell` is given each line as soon as it is known.
    """
    lines: list[str] = []

    def say(*more: str) -> None:
        for line in more:
            lines.append(one_line(line))
            tell(lines[-1])

    gpu, cases, all_run = _gpu(), project.cases(), True
    say(f"Python {platform.python_version()}, torch {machine.version('torch')}")
    say(f"GPU: {gpu or _why_no_gpu()}", "")
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        verdicts = pool.map(partial(_verdict, project), cases)
        for case, (verdict, runs) in zip(cases, verdicts, strict=True):
            say(f"{case}: {verdict}")
            all_run &= runs
    missing = _missing(project)
    advice = [
        (name, ", ".join(users), INSTALL.get(name, f"pip install {name}"))
        for name, users in missing.items()
    ]
    advice += [(name, *rest) for name, rest in PROGRAMS.items() if not shutil.which(name)]
    for name, use, command in advice:
        say("", f"missing {name}, for {use}:", f"    {command}")
    if missing.keys() & machine.EXTENSIONS:
        say(
            "", "To set up a GPU workstation with a compiler and the kernels:", f"    {WORKSTATION}"
        )
    return lines, all_run


def _verdict(project: Project, case: str) -> tuple[str, bool]:
    """Try a case's set-up and imports, and return how it would run and whether it would."""
    if lacking := project.lacks(case):
        return f"cannot run without {', '.join(lacking)}", False
    found, ended = _probe(project, case)
    if ended.status is None:
        return f"not known: its set-up did not end in {PROBE_SECONDS} s", False
    if found is None:
        return f"cannot run: Python ended in its set-up: {ended}", False
    if stop := found["error"]:
        return f"cannot run: cell {stop['cell']} gives {stop['message']}", False
    if not project.uses_gpu(case):
        verdict = "runs in full; it needs no GPU"
    elif found["device"] == "cuda":
        unmet = "; ".join(dict.fromkeys(found["unmet"]))
        verdict = "runs on the GPU" + (f", but some steps need {unmet}" if unmet else "")
    elif found["device"] == "cpu":
        reason = f"; the full size needs {found['lacks']}" if found["lacks"] else ""
        verdict = f"runs small on the CPU{reason}"
    else:
        verdict = "its imports work; it does not call `start`, so its device is not known"
    # A package that the notebook calls optional is listed with the missing ones, and is no doubt.
    optional = project.notebook(case).metadata.get("casebook", {}).get("gpu_optional", [])
    absent = tuple(f"No module named '{name.replace('-', '_')}'" for name in optional)
    real = [one for one in found["doubts"] if not one["message"].endswith(absent)]
    doubts = [f"; cell {one['cell']} may give {one['message']}" for one in real]
    return verdict + "".join(dict.fromkeys(doubts)), True


def _probe(project: Project, case: str) -> tuple[dict[str, Any] | None, Ended]:
    """Return what the probe found in a case, or None if it did not finish, and how it ended."""
    cells = [
        {"id": cell.id, "tags": tags(cell), "code": python_of(cell)}
        for cell in code_cells(project.notebook(case))
    ]
    with TemporaryDirectory() as folder:
        job, result = Path(folder, "cells.json"), Path(folder, "result.json")
        job.write_text(json.dumps(cells), encoding="utf-8")
        command = [sys.executable, "-P", str(PROBE), str(job), str(result)]
        ended = run_captured(command, importing(project.package), PROBE_SECONDS)
        if ended.status != 0 or not result.exists():
            return None, ended
        return json.loads(result.read_bytes()), ended


def _missing(project: Project) -> dict[str, list[str]]:
    """Return each package that is not installed, and what it is wanted for."""
    missing: dict[str, list[str]] = {}
    for case in project.cases():
        wants = project.notebook(case).metadata.get("casebook", {})
        for name in project.lacks(case):
            missing.setdefault(name, []).append(case)
        for name in [*wants.get("gpu_needs", []), *wants.get("gpu_optional", [])]:
            if not machine.has(name):
                missing.setdefault(name, []).append(f"{case} on a GPU")
    return missing | {name: [use] for name, use in TOOLS.items() if not machine.has(name)}


def _gpu() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties()
    return (
        f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability "
        f"{gpu.major}.{gpu.minor}, driver {machine.driver()}, CUDA {torch.version.cuda}"
    )


def _why_no_gpu() -> str:
    if driver := machine.driver():
        return f"none that this torch can use, though NVIDIA driver {driver} is installed"
    return "none"
