"""Launch a Triton kernel again without looking it up again.

`kernel[grid](...)` examines every argument at every call, to find the compiled version that suits
them. It then asks the driver about each address, and describes the launch for any profiler. For a
kernel of some microseconds that takes the host longer than the work takes the GPU.
"""

import math
from typing import Any

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import driver

# In bytes. Triton compiles one version for addresses that are multiples of it, and one for others.
ALIGNMENT = 16
NO_HOOKS = None, None, None  # the launch's description, and what to call before and after it


class Launcher:
    """A kernel with its grid and all of its arguments but the tensors, which must come first.

    Make it once for a shape, and keep it. `numbers` are the remaining arguments, constants too, and
    `options` are Triton's, such as `num_warps`. The kernel runs on the device of the first tensor.
    The others may also be tuples of tensors, or tensor descriptors.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *numbers: Any, **options: Any) -> None:
        self.kernel, self.grid = kernel, (*grid, 1, 1)[:3]
        self.numbers, self.options = numbers, options
        self.compiled: dict[tuple[Any, ...], Any] = {}  # by device and kinds of tensor
        self.aligned: dict[int, Any] = {}  # by device

    def __call__(self, *tensors: Any) -> None:
        device = tensors[0].get_device()
        if not _is_current(device):
            with torch.cuda.device(device):
                return self(*tensors)
        kinds = [device]
        addresses = _addresses(tensors, kinds)
        if not self._launch(self.compiled.get(tuple(kinds)), device, addresses):
            found = self.kernel[self.grid](*tensors, *self.numbers, **self.options)
            self.compiled[tuple(kinds)] = found  # None under the interpreter
            if all(isinstance(one, Tensor) and one.data_ptr() % ALIGNMENT == 0 for one in tensors):
                self.aligned[device] = found
        return None

    def again(self, *tensors: Tensor) -> bool:
        """Repeat an earlier call with other tensors, if that is possible, and say whether it was.

        This is quicker still, since it looks only at addresses. So the tensors must share a GPU,
        and every ordinary call must use the same dtypes, as which these are read.
        """
        device, addresses = tensors[0].get_device(), tuple(map(Tensor.data_ptr, tensors))
        usual = math.gcd(ALIGNMENT, *addresses) == ALIGNMENT and _is_current(device)
        return usual and self._launch(self.aligned.get(device), device, addresses)

    def _launch(self, known: Any, device: int, addresses: tuple[Any, ...]) -> bool:
        if known is None or _has_hooks():
            return False
        where = driver.active.get_current_stream(device), known.function, known.packed_metadata
        known.run(*self.grid, *where, *NO_HOOKS, *addresses, *self.numbers)
        return True


def _is_current(device: int) -> bool:
    return device < 0 or device == torch.cuda.current_device()


def _addresses(tensors: tuple[Any, ...], kinds: list[Any]) -> tuple[Any, ...]:
    """Return the tensors as the driver takes them. Add what Triton specialises on to `kinds`."""
    found: list[Any] = []
    for one in tensors:
        if isinstance(one, Tensor):
            address = one.data_ptr()
            kinds += one.dtype, address % ALIGNMENT
            found.append(address if one.is_cuda else one)  # Triton checks a tensor, and no number
        elif isinstance(one, tuple):
            kinds.append(len(one))
            found.append(_addresses(one, kinds))
        else:
            kinds += one.base.dtype, tuple(one.block_shape)
            found.append(one)
    return tuple(found)


def _has_hooks() -> bool:
    """Return whether a launch hook, such as Triton's profiler, is installed."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))
