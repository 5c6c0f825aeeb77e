"""Choose the device that a notebook runs on, and seed everything."""

import os
import random
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from helpers import needs
from helpers.runtime import machine
from helpers.runtime.interpreter import interpret_triton


def prepare(device: str, seed: int, packages: Sequence[str], gib: float, triton: bool) -> str:
    """Return "cuda" or "cpu". `machine.chosen` then says what the full size lacks, if anything."""
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu or cuda, not {device!r}")
    had_room = machine.chosen.get("gib") == gib  # and may have filled it with its own tensors since
    machine.chosen.clear()
    missing = [name for name in packages if not machine.has(name)]
    if not torch.cuda.is_available():
        missing = ["a CUDA GPU"]
    elif device != "cpu":
        wanted = [needs.triton_on_gpu()] if triton else []
        wanted += [needs.gpu_memory(gib)] if gib and not had_room else []
        missing += [need.name for need in wanted if not need]
    if device == "cuda" and missing:
        raise RuntimeError(f"device=cuda needs {' and '.join(missing)}; see `casebook doctor`")
    if device == "cpu" or missing:
        interpret_triton()
        # The interpreter computes in NumPy, which warns of overflows that a GPU passes over.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
        machine.chosen.update(device="cpu")
    else:
        machine.chosen.update(device="cuda", gib=gib)
    machine.chosen.update(seed=seed, lacks=" and ".join(missing))
    warnings.filterwarnings("ignore", "nvfuser is no longer")  # flash-attn's MLP, at every call
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.update(machine.KEEP_AUTOTUNING | dict(os.environ))
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    return str(machine.chosen["device"])
