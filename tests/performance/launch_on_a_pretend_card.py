"""Print what Triton hands to its driver, with a Launcher and without. It needs no GPU.

Triton's own compiler and runtime do the work. Only the driver is a stand-in, which records.
"""

import json
from itertools import count
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from helpers.performance.launcher import Launcher

handles, seen, looked_up = count(1), [], []


def plain(value):
    if isinstance(value, tuple):
        return [plain(one) for one in value]
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    return value if isinstance(value, int | float) else type(value).__name__


def record(*arguments):
    seen.append(plain(arguments))


@triton.jit
def scale(x_ptr, out_ptrs, size, factor, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out_ptrs[1] + index, tl.load(x_ptr + index, index < size) * factor, index < size)


@triton.jit
def copy(out_ptr, source):
    block = source.load([0])
    tl.store(out_ptr + tl.arange(0, block.shape[0]), block)


if __name__ == "__main__":
    utils = SimpleNamespace(
        load_binary=lambda *_: (1, next(handles), 0, 0, 1024),
        get_device_properties=lambda _: {"max_shared_mem": 2**16},
        unload_module=lambda _: None,
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: stream,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda *_: record,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    scale.add_pre_run_hook(lambda *_, **__: looked_up.append(stream))

    a, b = torch.ones(2, 64)
    kinds = [(a, (a, b)), (a[1:], (a, b)), (a, (a, b[1:])), (a.half(), (a, b))]
    calls = [*kinds, (b, (b, a)), *kinds]
    launcher = Launcher(scale, (3, 2), 48, 0.5, 64, num_warps=2)
    for stream, tensors in enumerate(calls):  # noqa: B007  (the driver reads it)
        launcher(*tensors)
    ours, slow, seen = seen, list(looked_up), []
    for stream, tensors in enumerate(calls):  # noqa: B007
        scale[3, 2](*tensors, 48, 0.5, 64, num_warps=2)
    found, seen = {"ours": ours, "Triton's": seen, "looked up": slow}, []
    copier = Launcher(copy, (1,))
    for source, size in [(b, 16), (b, 32), (b.half(), 16), (b[32:], 16)]:
        copier(a, TensorDescriptor.from_tensor(source, [size]))
    print(json.dumps(found | {"described": seen}))
