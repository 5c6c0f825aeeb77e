"""Ask the profiler which GPU kernels a call launches."""

import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from helpers.performance.exclusive import alone


class Launch(NamedTuple):
    """One GPU kernel, with its start (after that of the first) and its length in microseconds."""

    name: str
    start: float
    duration: float

    @property
    def short_name(self) -> str:
        """The name without its C++ return type, template arguments and parameters."""
        name = self.name.removeprefix("void ").replace("(anonymous namespace)::", "")
        return re.split(r"[<(]", name)[0]


def launches(call: Callable[[], Any]) -> list[Launch]:
    """Return the kernels of one warm call, in order, without memcpys and memsets."""
    if not torch.cuda.is_available():
        raise RuntimeError("listing GPU kernels needs a CUDA GPU")
    call()
    alone()
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            call()
            torch.cuda.synchronize()
        events = profiler.events() or []
    spans = sorted(
        (event.time_range.start, event.time_range.elapsed_us(), event.name)
        for event in events
        if event.device_type == DeviceType.CUDA and not event.name.startswith(("Memcpy", "Memset"))
    )
    if not spans:
        raise RuntimeError("the profiler saw no GPU kernel")
    return [Launch(name, start - spans[0][0], length) for start, length, name in spans]
