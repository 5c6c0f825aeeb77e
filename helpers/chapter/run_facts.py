"""The first and last cells of a chapter: choose a device, and say what the run used."""

from collections.abc import Sequence
from html import escape

import torch

from helpers.chapter import recorded, replay
from helpers.chapter.text import card, emit, table
from helpers.runtime import machine
from helpers.startup import prepare


def start(
    device: str = "auto",
    seed: int = 0,
    *,
    gpu_needs: Sequence[str] = (),
    gpu_gib: float = 0,
    triton: bool = False,
    small_on_cpu: bool = True,
) -> str:
    """Seed everything, and return "cuda" or "cpu".

    On a CPU this turns Triton's interpreter on, so call it before anything imports Triton.

    Args:
        device: "auto" takes the GPU if it has what the next three arguments ask for. "cuda"
            raises an error if it does not.
        gpu_needs: Packages without which nothing in the notebook can use the GPU.
        gpu_gib: The least GPU memory in which the notebook runs.
        triton: The notebook runs Triton kernels, which need a card from Ampere on.
        small_on_cpu: False for a notebook that runs in full on a CPU.
    """
    device = prepare(device, seed, gpu_needs, gpu_gib, triton)
    if device == "cuda":
        text = f"On {torch.cuda.get_device_name()}, with seed {seed}."
    elif small_on_cpu:
        lacks = machine.chosen["lacks"]
        text = f"On the CPU, at a small size, with seed {seed}."
        text += f" The full size needs {lacks}." if lacks else ""
    else:
        text = f"On the CPU, with seed {seed}."
    recorded.follow_the_notebook()
    emit(card("this run", escape(text), "quiet"), text)
    return device


def environment() -> None:
    """Show the card, versions, precision flags and peak memory of this run."""
    facts = replay.environment or machine.snapshot()
    peaks = {f"peak {at} memory": facts[f"peak_{at.lower()}_bytes"] for at in ("GPU", "host")}
    rows = {name: facts[name] for name in ("card", "driver", "cuda", "cpu", "python", "seed")}
    rows |= facts["packages"] | (facts["matmul"] or {})
    rows |= {name: f"{size / 2**30:.1f} GiB" for name, size in peaks.items() if size}
    table({"item": name, "value": value} for name, value in rows.items() if value is not None)
