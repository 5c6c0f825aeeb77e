"""Make the real mamba-ssm importable and runnable on a CPU, under Triton's interpreter.

Its Triton kernels run unchanged. causal-conv1d is CUDA only, so two plain functions stand in for
it. float32 and float16 are right in the interpreter; bfloat16 is silently wrong.
"""

import importlib.util
import os
import sys
from contextlib import nullcontext
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor


def import_mamba(device: str) -> None:
    """Import `mamba_ssm` for this device. On a CPU, this changes the process for good."""
    if importlib.util.find_spec("mamba_ssm") is None:
        raise ModuleNotFoundError("mamba-ssm is not installed; `casebook doctor` has the command")
    if device != "cpu":
        importlib.import_module("mamba_ssm")
        return
    os.environ["TRITON_INTERPRET"] = "1"
    sys.modules.setdefault("selective_scan_cuda", ModuleType("selective_scan_cuda"))
    setattr(torch.cuda, "device", _NoDevice)  # noqa: B010  (mypy refuses to assign to a type)
    import triton

    if "mamba_ssm" not in sys.modules:  # transformers tries to import it, and leaves parts behind
        for name in [name for name in sys.modules if name.startswith("mamba_ssm.")]:
            del sys.modules[name]
    # Autotuning times kernels on a GPU, so keep one configuration of each.
    autotune = triton.autotune
    triton.autotune = lambda configs, *args, **kwargs: autotune(configs[-1:], *args, **kwargs)
    try:
        layer = importlib.import_module("mamba_ssm.modules.mamba2")
    finally:
        triton.autotune = autotune
    vars(layer).update(
        causal_conv1d_fn=conv, causal_conv1d_varlen_states=conv_states, causal_conv1d_update=None
    )


class _NoDevice(nullcontext[Any]):
    """Stands in for `torch.cuda.device`, which every mamba-ssm launcher enters."""


def conv(
    x: Float[Tensor, "batch channels tokens"],
    weight: Float[Tensor, "channels width"],
    bias: Float[Tensor, " channels"] | None = None,
    seq_idx: Int[Tensor, "batch tokens"] | None = None,
    activation: str | None = None,
) -> Float[Tensor, "batch channels tokens"]:
    """`causal_conv1d_fn` 1.7: other requests are selected away, and `seq_idx < 0` gives zero."""
    batch, _, tokens = x.shape
    width = weight.shape[1]
    if seq_idx is None:
        seq_idx = torch.zeros(batch, tokens, dtype=torch.int32)
    if seq_idx.shape != (batch, tokens):
        raise RuntimeError("the CPU stand-in for causal-conv1d needs one seq_idx for each token")
    windows = F.pad(x.float(), (width - 1, 0)).unfold(-1, width, 1)
    owners = F.pad(seq_idx, (width - 1, 0), value=-1).unfold(-1, width, 1)
    own = (owners == seq_idx[..., None])[:, None]
    y = (windows.where(own, 0.0) * weight.float()[:, None]).sum(-1)
    y = y if bias is None else y + bias.float()[:, None]
    # In float64, because a CPU's float32 SiLU rounds the end of a tensor differently.
    y = F.silu(y.double()) if activation else y
    return y.where(seq_idx[:, None] >= 0, 0.0).to(x.dtype).mT.contiguous().mT


def conv_states(
    x: Float[Tensor, "tokens channels"], cu_seqlens: Int[Tensor, " bounds"], state_len: int
) -> Float[Tensor, "requests channels width"]:
    """`causal_conv1d_varlen_states`: each request's last inputs, after zeros if it is short."""
    requests = (x[start:end].T for start, end in pairwise(cu_seqlens.tolist()))
    return torch.stack([F.pad(request, (state_len, 0))[:, -state_len:] for request in requests])
