"""What the batch-invariant kernels ask of their tensors, and how they multiply two tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from helpers.runtime import gpu
from helpers.runtime.interpreter import require_interpreter

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def ready(*tensors: Tensor) -> list[Tensor]:
    """The tensors with aligned, unbroken rows, so that one compiled kernel takes them all.

    Triton's interpreter is wrong in bfloat16, so on a CPU they are float32.
    """
    first = tensors[0]
    if first.dtype not in DTYPES:
        raise ValueError(f"the kernels take bfloat16, float16 or float32, not {first.dtype}")
    if kinds := {(x.dtype, x.device) for x in tensors} - {(first.dtype, first.device)}:
        raise ValueError(
            f"one tensor is {first.dtype} on {first.device}, and another {kinds.pop()}"
        )
    if not first.is_cuda:
        require_interpreter()
        return [x.float().contiguous() for x in tensors]
    if newer := gpu.too_old(first.device):
        raise RuntimeError(f"the batch-invariant kernels need {newer}")
    return [x if _aligned(x) else x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _aligned(x: Tensor) -> bool:
    rows_are = x.is_contiguous() or not any(step % 16 for step in x.stride()[:-1])
    return x.stride(-1) == 1 and rows_are and x.data_ptr() % 16 == 0


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor, GPU: tl.constexpr) -> tl.tensor:
    """`total + a @ b`. Tensor cores take the terms 16 at a time, in order, whatever the tile."""
    if GPU:
        total = tl.dot(a, b, total, input_precision="ieee")
    else:  # NumPy's product keeps no order, but in float64 that does not show
        total += tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    return total
