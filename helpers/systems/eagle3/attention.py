"""EAGLE-3's training attention: one fused causal kernel, and the diagonals merged into it."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from helpers import cards
from helpers.systems.eagle3 import diagonals
from helpers.systems.eagle3.rope import rope

aten = torch.ops.aten
BUCKET = 128  # lengths are padded to a multiple of this, because cuDNN makes a plan for each shape


class Eagle3Attention(nn.Module):
    """Takes the place of SpecForge's `LlamaFlashAttention`: same parameters, same arguments.

    It runs in bfloat16 or float16 on a GPU, and in float32 on a CPU under Triton's interpreter.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.head_dim = dim = getattr(config, "head_dim", None) or hidden // heads
        kv_heads, rotary = config.num_key_value_heads, LlamaRotaryEmbedding(config)
        if rotary.rope_type not in ("default", "linear", "llama3"):
            raise ValueError(f"RoPE must be default, linear or llama3, not {rotary.rope_type}")
        if heads % kv_heads or dim % 8:
            raise ValueError(
                f"{heads} heads of {dim} need whole groups and a multiple of 8 channels"
            )
        self.q_proj = nn.Linear(2 * hidden, heads * dim, bias=False)
        self.k_proj = nn.Linear(2 * hidden, kv_heads * dim, bias=False)
        self.v_proj = nn.Linear(2 * hidden, kv_heads * dim, bias=False)
        self.o_proj = nn.Linear(heads * dim, hidden, bias=False)
        with torch.device("cpu"):  # no buffer, so that `.to(bfloat16)` cannot round it
            self.frequencies = LlamaRotaryEmbedding(config).get_buffer("inv_freq").clone()

    def forward(
        self,
        hidden_states: Float[Tensor, "batch length width"],
        cache_hidden: list[list[Tensor]] | None = None,
        attention_mask: Shaped[Tensor, "batch length"] | None = None,
        position_ids: Int[Tensor, "#batch length"] | None = None,
        past_key_values: None = None,
        output_attentions: bool = False,
        use_cache: bool = False,
    ) -> Float[Tensor, "batch length hidden"]:
        """One step. Pass the same `cache_hidden`, at first `[[], []]`, to every step of a batch.

        `attention_mask` is ones and then zeros. With one, step `s` gives zeros for the padding and
        for the last `s` tokens, which have nothing left to predict.
        """
        (batch, length, _), device = hidden_states.shape, hidden_states.device
        cache = [[], []] if cache_hidden is None else cache_hidden
        step, padded = len(cache[0]), triton.cdiv(length, BUCKET) * BUCKET
        if past_key_values is not None or output_attentions:
            raise ValueError("this back end keeps its keys in cache_hidden, and forms no weights")
        if step and cache[0][0].shape[:2] != (batch, padded):
            raise ValueError("cache_hidden is from another batch; start each batch with [[], []]")
        live = _live_rows(attention_mask, hidden_states, step)
        if position_ids is None:
            position_ids = torch.arange(length, device=device)
        positions = (position_ids + step).expand(batch, length)
        self.frequencies = self.frequencies.to(device)

        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (p(hidden_states).unflatten(-1, (-1, self.head_dim)) for p in projections)
        _check_device(q)
        q, k = (rope(x, positions, self.frequencies, padded) for x in (q, k))
        v = v if padded == length else F.pad(v, (0, 0, 0, 0, 0, padded - length))
        cache[0], cache[1] = [*cache[0], k], [*cache[1], v]
        out = self.o_proj(_Attend.apply(q, live, *cache[0], *cache[1]).flatten(2))
        return out if padded == length else out[:, :length].contiguous()


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, live: Tensor, *cached: Tensor) -> Tensor:
        keys, values = cached[: len(cached) // 2], cached[len(cached) // 2 :]
        out, lse, ctx.extra = causal(q, keys[0], values[0])
        # This overwrites out and lse, so it is the merged ones that are saved.
        diagonals.merge(q, keys, values, out, lse, live)
        ctx.save_for_backward(q, out, lse, *cached)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, out, lse, *cached = ctx.saved_tensors
        (k, *keys), (v, *values) = cached[: len(cached) // 2], cached[len(cached) // 2 :]
        d_out = d_out.contiguous()
        # Given the merged out and lse, the causal backward gives the first step's true share.
        d_q, d_k, d_v = _causal_backward(d_out, q, k, v, out, lse, ctx.extra)
        d_keys, d_values = diagonals.backward(q, keys, values, out, lse, d_out, d_q)
        return d_q, None, d_k, *d_keys, d_v, *d_values


def causal(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Any]:
    """Causal attention, its log-sum-exp, and what else its backward asks for."""
    qkv, kernel = [t.transpose(1, 2) for t in (q, k, v)], causal_kernel(q, k, v)
    if kernel == "cuDNN":
        out, lse, *rest = aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, True)
    elif kernel == "flash":
        out, lse, *rest = aten._scaled_dot_product_flash_attention(*qkv, 0.0, True)
    else:
        out, lse, *rest = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, True)
    return out.transpose(1, 2).contiguous(), lse.contiguous(), (kernel, rest[4:6])


def causal_kernel(q: Tensor, k: Tensor, v: Tensor) -> str:
    """Which of PyTorch's fused kernels takes these tensors on this card: cuDNN's, if it can.

    Their limits on head size differ by card, and calling a kernel by name skips PyTorch's check.
    """
    if not q.is_cuda:
        return "CPU"
    with torch.enable_grad():  # some limits hold only where a backward pass will follow
        query, key, value = (t.transpose(1, 2) for t in (q, k, v))
        call = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, True, True)
        if torch.backends.cuda.can_use_cudnn_attention(call):
            return "cuDNN"
        if torch.backends.cuda.can_use_flash_attention(call):
            return "flash"
    raise ValueError(
        f"neither cuDNN's attention nor PyTorch's flash kernel takes heads of {q.shape[-1]} in "
        f"{q.dtype} on {torch.cuda.get_device_name(q.device)}"
    )


def _causal_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, extra: Any
) -> list[Tensor]:
    tensors, length = [t.transpose(1, 2) for t in (d_out, q, k, v, out)], q.shape[1]
    kernel, seeds = extra
    if kernel == "cuDNN":
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, lse, *seeds, None, None, None, length, length, 0.0, True
        )
    elif kernel == "flash":
        grads = aten._scaled_dot_product_flash_attention_backward(
            *tensors, lse, None, None, length, length, 0.0, True, *seeds
        )
    else:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, lse, 0.0, True)
    return [grad.transpose(1, 2).contiguous() for grad in grads]


def _live_rows(mask: Tensor | None, x: Tensor, step: int) -> Int[Tensor, " batch"]:
    if mask is None:
        return torch.full(x.shape[:1], x.shape[1], device=x.device)
    if mask.shape != x.shape[:2]:
        raise ValueError(f"attention_mask must be {list(x.shape[:2])}, not {list(mask.shape)}")
    mask = mask != 0
    if step == 0 and (mask[:, 1:] > mask[:, :-1]).any():  # once a batch, as it waits for the GPU
        raise ValueError("attention_mask must be padded on the right only")
    return mask.sum(dim=1).to(x.device) - step


def _check_device(q: Tensor) -> None:
    if q.is_cuda and (newer := cards.too_old(q.device)):
        raise RuntimeError(f"this back end needs {newer}")
    if q.dtype not in ((torch.bfloat16, torch.float16) if q.is_cuda else (torch.float32,)):
        raise ValueError(f"it takes 16-bit floats on a GPU and float32 on a CPU, not {q.dtype}")
    if not q.is_cuda and isinstance(triton.language.sum, triton.JITFunction):
        raise RuntimeError("on a CPU, set TRITON_INTERPRET=1 before Triton is first imported")
