"""The part of EAGLE-3's attention that is plain causal attention, on PyTorch's fused kernels.

Queries, keys and values are [batch, length, heads, dim], and a log-sum-exp [batch, heads, length].
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from helpers.systems.eagle3.ragged import Packing

aten = torch.ops.aten

# PyTorch caches cuDNN's backward plans under a key that lacks grad_output's strides. So a plan made
# for someone else's SDPA call of our shape would misread our grad_output, and ours would misread
# theirs. The key is compared byte for byte and holds the dropout probability: minus zero is still
# no dropout, and gives us plans of our own at no cost. With it, grad_output must always be dense.
PRIVATE_NO_DROPOUT = -0.0


def causal_each(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing | None
) -> tuple[Tensor, Tensor, Callable[..., list[Tensor]]]:
    """Causal attention within each sequence, its log-sum-exp, and its backward pass.

    That takes `d_out, q, k, v, out, lse`, and gives the gradients of the queries, keys and values.
    """
    if packing is None:
        out, lse, extra = causal(q, k, v)
        return out, lse, partial(_backward, extra)
    outs, lses, extras = zip(*map(causal, *map(packing.sequences, (q, k, v))), strict=True)
    return torch.cat(outs, dim=1), torch.cat(lses, dim=2), partial(_backward_each, packing, extras)


def _backward_each(packing: Packing, extras: tuple[Any, ...], *tensors: Tensor) -> list[Tensor]:
    *by_token, lse = tensors
    parts = lse.split([room for room in packing.rooms if room], dim=2)
    lses = [part.clone(memory_format=torch.contiguous_format) for part in parts]
    each = map(_backward, extras, *map(packing.sequences, by_token), lses)
    return [torch.cat(grads, dim=1) for grads in zip(*each, strict=True)]


def causal(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Any]:
    """Causal attention, its log-sum-exp, and what else its backward asks for."""
    qkv = [t.transpose(1, 2) for t in (q, k, v)]
    kernel = causal_kernel(*qkv)
    if kernel == "cuDNN":
        out, lse, *rest = aten._scaled_dot_product_cudnn_attention(
            *qkv, None, True, PRIVATE_NO_DROPOUT, True
        )
    elif kernel == "flash":
        out, lse, *rest = aten._scaled_dot_product_flash_attention(*qkv, 0.0, True)
    else:
        out, lse, *rest = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, True)
    out = out.transpose(1, 2).contiguous()
    if out.requires_grad:  # autograd will run the backward pass, with the same private plans
        out.register_hook(Tensor.contiguous)
    return out, lse.contiguous(), (kernel, rest[4:6])


def causal_kernel(q: Tensor, k: Tensor, v: Tensor) -> str:
    """Which of PyTorch's fused kernels takes these, heads first, on this card: cuDNN's, if it can.

    Their limits on head size differ by card, and calling a kernel by name skips PyTorch's check.
    """
    if not q.is_cuda:
        return "CPU"
    with torch.enable_grad():  # some limits hold only where a backward pass will follow
        call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, True, True)
        if torch.backends.cuda.can_use_cudnn_attention(call):
            return "cuDNN"
        if torch.backends.cuda.can_use_flash_attention(call):
            return "flash"
    raise ValueError(
        f"neither cuDNN's attention nor PyTorch's flash kernel takes heads of {q.shape[-1]} in "
        f"{q.dtype} on {torch.cuda.get_device_name(q.device)}"
    )


def _backward(
    extra: Any, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> list[Tensor]:
    tensors, length = [t.transpose(1, 2) for t in (d_out, q, k, v, out)], q.shape[1]
    kernel, seeds = extra
    if kernel == "cuDNN":
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, lse, *seeds, None, None, None, length, length, PRIVATE_NO_DROPOUT, True
        )
    elif kernel == "flash":
        grads = aten._scaled_dot_product_flash_attention_backward(
            *tensors, lse, None, None, length, length, 0.0, True, *seeds
        )
    else:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, lse, 0.0, True)
    return [grad.transpose(1, 2).contiguous() for grad in grads]
