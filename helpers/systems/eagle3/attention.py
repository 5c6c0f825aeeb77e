"""EAGLE-3's training attention: one fused causal kernel, and the diagonals merged into it."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from helpers.runtime import gpu
from helpers.runtime.interpreter import require_interpreter
from helpers.systems.eagle3.attend import Keys, Step, attend
from helpers.systems.eagle3.ragged import Packing, packing_for

BUCKET = 128  # lengths are padded to a multiple of this, because cuDNN makes a plan for each shape


class Eagle3Attention(nn.Module):
    """Takes the place of SpecForge's `LlamaFlashAttention`: same parameters, same arguments.

    It runs in bfloat16 or float16 on a GPU, and in float32 on a CPU under Triton's interpreter.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.head_dim = dim = getattr(config, "head_dim", None) or hidden // heads
        kv_heads, settings = config.num_key_value_heads, config.rope_parameters
        kind = "mrope" if "mrope_section" in settings else settings["rope_type"]
        if kind not in ("default", "linear", "llama3"):
            raise ValueError(f"RoPE must be default, linear or llama3, not {kind}")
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
        if 2 * len(self.frequencies) != dim:
            raise ValueError("RoPE must turn every channel, so partial_rotary_factor must be 1")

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
        for the last `s` tokens, which have nothing left to predict. If the first step's mask has
        much padding, only the real tokens are computed, and the cache holds them in one row.
        Whatever the padding holds, NaN too, reaches no output and no gradient.
        """
        (batch, length, _), device = hidden_states.shape, hidden_states.device
        cache = [[], []] if cache_hidden is None else cache_hidden
        step, padded = len(cache[0]), -(-length // BUCKET) * BUCKET
        if past_key_values is not None or output_attentions:
            raise ValueError("this back end keeps its keys in cache_hidden, and forms no weights")
        if attention_mask is not None and attention_mask.shape != (batch, length):
            given = list(attention_mask.shape)
            raise ValueError(f"attention_mask must be {[batch, length]}, not {given}")
        if step:
            packing = _packing_of(cache[0], batch, length, padded)
            known = isinstance(cache[0], Keys) and cache[0].unpadded_mask is attention_mask
            unpadded = attention_mask is None or known
        else:
            _check_device(hidden_states)
            lengths = [length] * batch if attention_mask is None else _lengths(attention_mask)
            packing = packing_for(lengths, length, BUCKET, device)
            unpadded = sum(lengths) == batch * length
        # At a few hundred tokens the GPU waits for each launch, so this makes as few as it can.
        if position_ids is None:
            positions = torch.arange(step, step + length, device=device).expand(batch, length)
        else:
            positions = (position_ids.to(device) + step).expand(batch, length)
        alive = None if attention_mask is None else attention_mask.to(device)[:, step:]

        if packing is None and alive is not None and not unpadded:
            # A weight of zero does not stop a NaN, so the padding itself must become zeros: in the
            # input, and through the second `where` in grad_output.
            keep = F.pad(alive != 0, (0, length - alive.shape[1]))[..., None]
            out = self._step(hidden_states.where(keep, 0), positions, alive, padded, None, cache)
            return out[:, :length].where(keep, 0)
        if packing is None:
            out = self._step(hidden_states, positions, alive, padded, None, cache)
            cast(Keys, cache[0]).unpadded_mask = attention_mask
            return out if padded == length else out[:, :length].contiguous()
        live = torch.full((batch,), length, device=device) if alive is None else (alive != 0).sum(1)
        x, positions = (packing.pack(t, live) for t in (hidden_states, positions[..., None]))
        # Dead tokens are zeros here, and `unpack` gives them no gradient.
        out = self._step(x, positions[..., 0], None, x.shape[1], packing, cache)
        return packing.unpack(out, live)

    def _step(
        self,
        x: Float[Tensor, "batch length width"],
        positions: Int[Tensor, "batch length"],
        alive: Shaped[Tensor, "batch fewer"] | None,
        padded: int,
        packing: Packing | None,
        cache: list[list[Tensor]],
    ) -> Float[Tensor, "batch padded hidden"]:
        if self.frequencies.device != x.device:
            with torch.inference_mode(False):  # training may follow, and must save them
                self.frequencies = self.frequencies.to(x.device)
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (torch.unflatten(p(x), -1, (-1, self.head_dim)) for p in projections)
        if q.dtype not in ((torch.bfloat16, torch.float16) if q.is_cuda else (torch.float32,)):
            raise ValueError(f"it takes 16-bit floats on a GPU and float32 on a CPU, not {q.dtype}")
        alive = x.new_ones(x.shape[:2]) if alive is None else alive
        if not x.is_cuda:  # Triton's interpreter would refuse a mask in bfloat16
            alive = alive != 0
        step = Step(positions, self.frequencies, alive, padded, packing)
        return self.o_proj(self._attend(q, k, v, step, cache).flatten(2))

    _attend = staticmethod(attend)


def _lengths(mask: Shaped[Tensor, "batch length"]) -> list[int]:
    real = (mask.cpu() != 0).numpy()  # once a batch, as it waits for the GPU
    if (real[:, 1:] > real[:, :-1]).any():
        raise ValueError("attention_mask must be padded on the right only")
    return real.sum(axis=1).tolist()


def _packing_of(keys: list[Tensor], batch: int, length: int, padded: int) -> Packing | None:
    packing = keys.packing if isinstance(keys, Keys) else None
    held = (len(packing.rooms), packing.length) if packing else keys[0].shape[:2]
    if held != (batch, length if packing else padded):
        raise ValueError("cache_hidden is from another batch; start each batch with [[], []]")
    return packing


def _check_device(x: Tensor) -> None:
    if not x.is_cuda:
        require_interpreter()
    elif newer := gpu.too_old(x.device):
        raise RuntimeError(f"this back end needs {newer}")
