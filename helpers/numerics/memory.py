"""How much memory a call takes."""

import gc
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import psutil
import torch

from helpers import machine

T = TypeVar("T")


def allocated() -> int | None:
    """The bytes in live GPU tensors, or None if this process has not used a GPU."""
    return torch.cuda.memory_allocated() if torch.cuda.is_initialized() else None


def peak_of(call: Callable[[], Any]) -> int | None:
    """Run `call`. The most GPU memory that it held at once, beyond what was live before it."""
    if (before := allocated()) is None:
        call()
        return None
    machine.peaks["gpu"] = max(machine.peaks["gpu"], torch.cuda.max_memory_allocated())
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def host_peak_of(call: Callable[[], T]) -> tuple[T, int]:
    """The call's result, and the most resident memory that it added, sampled every 2 ms."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        return call(), max(*samples, process.memory_info().rss) - samples[0]
    finally:
        done.set()


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    said = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def release() -> None:
    """Give back what a finished or failed call left in the allocator."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
