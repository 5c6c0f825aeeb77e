"""What this machine can run, what it lacks, and how to get it."""

import platform
import shutil

from helpers import machine
from helpers.publish.project import Project

WORKSTATION = (
    "conda env create -f environment.yml && conda activate kernel-casebook && make kernels"
)
PIP = "pip install --no-build-isolation"
MAMBA_FOR_CPU = (
    f"MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE {PIP} --no-deps mamba-ssm==2.3.2.post1"
)
INSTALL = {
    "jupyter-book": "pip install jupyter-book==1.0.4.post1",
    "mamba-ssm": f"{PIP} --no-deps mamba-ssm==2.3.2.post1",
    "causal-conv1d": f"{PIP} causal-conv1d==1.7.0",
    "flash-attn": f"{PIP} flash-attn==2.8.3.post2",
    "fused-dense-lib": "make kernels",
    "specforge": "pip install --no-deps specforge==0.2.0",
}
TOOLS = {"jupyter-book": "casebook build", "jupyterlab": "make lab"}
PROGRAMS = {
    "npm": ("pages that load nothing from a CDN", "sudo apt-get install npm"),
    "chromium": ("the browser tests", "sudo apt-get install chromium"),
}


def examine(project: Project) -> tuple[list[str], bool]:
    """The report's lines, and whether every case can run here at some size."""
    card = _card()
    lines = [f"Python {platform.python_version()}, torch {machine.version('torch')}"]
    lines += [f"GPU: {card or _why_no_card()}", ""]
    missing: dict[str, list[str]] = {}
    all_run = True
    for case in project.cases():
        wants = project.notebook(case).metadata.get("casebook", {})
        always, for_gpu, optional = (
            [name for name in wants.get(key, []) if not machine.has(name)]
            for key in ("needs", "gpu_needs", "gpu_optional")
        )
        if always:
            verdict, all_run = f"cannot run without {', '.join(always)}", False
        elif not project.uses_gpu(case):
            verdict = "runs in full; it needs no GPU"
        elif lacks := ([] if card else ["a CUDA GPU"]) + for_gpu:
            verdict = f"runs small on the CPU; the full size needs {' and '.join(lacks)}"
        else:
            verdict = "runs on the GPU" + (f", without {', '.join(optional)}" if optional else "")
        lines.append(f"{case}: {verdict}")
        for name in always + for_gpu + optional:
            missing.setdefault(name, []).append(case if name in always else f"{case} on a GPU")
    missing |= {name: [use] for name, use in TOOLS.items() if not machine.has(name)}
    lines.append("")
    for name, users in missing.items():
        command = INSTALL.get(name, f"pip install {name}")
        command = MAMBA_FOR_CPU if name == "mamba-ssm" and not card else command
        lines += [f"missing {name}, for {', '.join(users)}:", f"    {command}"]
    for name, (use, command) in PROGRAMS.items():
        if not shutil.which(name):
            lines += [f"missing {name}, for {use}:", f"    {command}"]
    if not card or missing.keys() & machine.EXTENSIONS:
        lines += ["To set up a GPU workstation with all the kernels:", f"    {WORKSTATION}"]
    return lines, all_run


def _card() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    return f"{torch.cuda.get_device_name()}, driver {machine.driver()}, CUDA {torch.version.cuda}"


def _why_no_card() -> str:
    if driver := machine.driver():
        return f"none that this torch can use, though NVIDIA driver {driver} is installed"
    return "none"
