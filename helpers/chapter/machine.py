"""The first and last cells of a chapter: choose a device, and say what the run used."""

import os
import random
import warnings
from collections.abc import Sequence
from html import escape

import numpy as np
import torch

from helpers import machine
from helpers.chapter.text import card, emit, table


def start(
    device: str = "auto", seed: int = 0, *, gpu_needs: Sequence[str] = (), small_on_cpu: bool = True
) -> str:
    """Seed everything, and return "cuda" or "cpu".

    "auto" takes the GPU if there is one and the packages in `gpu_needs` are installed. On a CPU
    this turns Triton's interpreter on, so call it before anything imports Triton. A notebook that
    runs in full on a CPU passes `small_on_cpu=False`.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu or cuda, not {device!r}")
    missing = [name for name in gpu_needs if not machine.has(name)]
    if not torch.cuda.is_available():
        missing = ["a CUDA GPU"]
    if device == "cuda" and missing:
        raise RuntimeError(f"device=cuda needs {' and '.join(missing)}; see `casebook doctor`")
    if device == "cpu" or missing:
        os.environ["TRITON_INTERPRET"] = "1"
        # The interpreter computes in NumPy, which warns of overflows that a GPU passes over.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
        reason = f" The full size needs {' and '.join(missing)}." if missing else ""
        device, text = "cpu", f"On the CPU, at a small size, with seed {seed}.{reason}"
        text = text if small_on_cpu else f"On the CPU, with seed {seed}."
    else:
        device, text = "cuda", f"On {torch.cuda.get_device_name()}, with seed {seed}."
    warnings.filterwarnings("ignore", "nvfuser is no longer")  # flash-attn's MLP, at every call
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    machine.chosen.update(device=device, seed=seed)
    emit(card("this run", escape(text), "quiet"), text)
    return device


def environment() -> None:
    """Show the card, versions, precision flags and peak memory of this run."""
    facts = machine.snapshot()
    peaks = {f"peak {at} memory": facts[f"peak_{at.lower()}_bytes"] for at in ("GPU", "host")}
    rows = {name: facts[name] for name in ("card", "driver", "cuda", "cpu", "python", "seed")}
    rows |= facts["packages"] | facts["matmul"]
    rows |= {name: f"{size / 2**30:.1f} GiB" for name, size in peaks.items() if size}
    table({"item": name, "value": value} for name, value in rows.items() if value is not None)
