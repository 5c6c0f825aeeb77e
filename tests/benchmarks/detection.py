"""How often the tools find planted faults, how often they cry wolf, and the least that they see.

Run it from the project's root: python -m tests.benchmarks.detection
"""

import itertools
import sys
from functools import partial
from multiprocessing import get_context

import torch
import transformers

from tests.numerics.planted_faults import CONTROLS, FAULTS, SIZED
from tests.numerics.small_models import ARCHITECTURES, DTYPES, Small

FAULT_SEEDS, CONTROL_SEEDS = range(100, 102), range(100, 110)  # none was used to set a threshold
SIZES = [a * 10.0**b for b in range(-9, 0) for a in (1, 2, 5)]


def outcomes(trial, dtype, seeds):
    for seed, architecture in itertools.product(seeds, ARCHITECTURES):
        if (right := trial(Small(architecture, dtype, seed))) is not None:
            yield right


def rate(name, dtype):
    trials = CONTROLS | {fault.__name__: fault for fault in FAULTS}
    results = list(
        outcomes(trials[name], dtype, CONTROL_SEEDS if name in CONTROLS else FAULT_SEEDS)
    )
    return f"{name}, {dtype}: right in {sum(results)} of {len(results)}"


def smallest(fault, dtype):
    """The least size that is found in every architecture, by bisection."""
    low, high = -1, len(SIZES)
    while high - low > 1:
        middle = (low + high) // 2
        found = all(outcomes(partial(fault, size=SIZES[middle]), dtype, FAULT_SEEDS[:1]))
        low, high = (low, middle) if found else (middle, high)
    return f"{fault.__name__}, {dtype}: least found {[*SIZES, torch.inf][high]:.0e}"


def work(job):
    sys.modules["mamba_ssm"] = None  # its kernels need a GPU
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    return job()


if __name__ == "__main__":
    names = [*CONTROLS, *(fault.__name__ for fault in FAULTS)]
    jobs = [partial(rate, name, dtype) for name in names for dtype in DTYPES]
    jobs += [partial(smallest, fault, dtype) for fault in SIZED for dtype in DTYPES]
    with get_context("spawn").Pool(2) as pool:
        for line in pool.imap(work, jobs):
            print(line, flush=True)
