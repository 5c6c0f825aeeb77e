"""Check released kernels on a GPU: python -m tests.gpu.survey.run FILE.json [NAME ...]

Each check, and the confirmation of its findings, has a process of its own, since confirming a
crash ruins one. The exit status is 1 if a finding was not confirmed.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from helpers.runtime import machine
from helpers.runtime.process import in_subprocess
from tests.gpu.survey.released import ENTRIES

FORMAT = 1
PACKAGES = ("torch", "triton", "liger-kernel", "mamba-ssm", "flash-attn")


def load(name):
    import torch  # again, as this function is sent to another process

    from helpers.systems.mamba2.library import import_mamba
    from tests.gpu.survey.released import DEVICE, ENTRIES

    if name.startswith("mamba"):
        import_mamba(DEVICE)
    torch.manual_seed(0)
    return ENTRIES[name]()


def checked(name):
    from helpers import check_kernel

    report = check_kernel(*load(name))
    return {"findings": sorted(report.findings), "report": str(report).splitlines()}


def confirmed(name, findings):
    from tests.gpu.survey import confirm

    entry, seen = load(name), dict.fromkeys(findings)
    for finding in sorted(findings, key="crash".__eq__):  # nothing can run after that one
        if show := getattr(confirm, finding.replace("-", "_"), None):
            each = (show(*entry[:2], case) for case in entry.cases)
            seen[finding] = next(filter(None, each), None)
    return seen


def survey(name):
    try:
        run = in_subprocess(checked, name, using=[load])
        findings = run["findings"]
        seen = in_subprocess(confirmed, name, findings, using=[load]) if findings else {}
    except RuntimeError as error:
        return {"findings": {"the survey failed": None}, "reports": [str(error).splitlines()]}
    print(name, seen, flush=True)
    return {"findings": seen, "reports": [run["report"]]}


def main(file, *names):
    # mamba-ssm's scan would tune for minutes. This gives each of its kernels one tile.
    os.environ.update(MAMBA_DETERMINISTIC="1", TRITON_CACHE_AUTOTUNING="0", OMP_NUM_THREADS="1")
    names = names or list(ENTRIES)[::-1]  # the slowest start first
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        kernels = dict(zip(names, pool.map(survey, names), strict=True))
    facts = {"format": FORMAT, "card": torch.cuda.get_device_name()}
    facts["packages"] = {package: machine.version(package) for package in PACKAGES}
    Path(file).write_text(json.dumps(facts | {"kernels": kernels}, indent=1) + "\n")
    return int(not all(all(kernel["findings"].values()) for kernel in kernels.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
