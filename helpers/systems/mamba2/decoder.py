"""Run a mamba-ssm language model token by token, with the state in a dtype of your choice."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor


class Decoder:
    """A batch of sequences that start empty.

    mamba-ssm's own cache takes one dtype for both of its states, and the convolution's must be the
    weights'. So the scan's state is allocated apart. It is float32 unless you ask for less, because
    a 16-bit state is rounded at every token, and the error builds up.
    """

    def __init__(
        self, model: Any, batch: int = 1, state_dtype: torch.dtype = torch.float32
    ) -> None:
        from mamba_ssm.utils.generation import InferenceParams

        if state_dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"state_dtype must be float16, bfloat16 or float32, not {state_dtype}")
        if state_dtype == torch.bfloat16 and model.lm_head.weight.is_cpu:
            raise ValueError("bfloat16 state needs a GPU: Triton's interpreter gets it wrong")
        self.model, self.batch = model, batch
        # Any offset above zero selects the one-token path, and Mamba has no other use for it.
        self.cache = InferenceParams(max_seqlen=1, max_batch_size=batch, seqlen_offset=1)
        for number, layer in enumerate(model.backbone.layers):
            conv, ssm = layer.allocate_inference_cache(batch, 1)
            self.cache.key_value_memory_dict[number] = conv, ssm.to(state_dtype)

    @property
    def cache_bytes(self) -> int:
        return sum(t.nbytes for pair in self.cache.key_value_memory_dict.values() for t in pair)

    @torch.no_grad()
    def step(self, tokens: Int[Tensor, " batch"]) -> Float[Tensor, "batch vocab"]:
        """Read one token of each sequence, and return the logits of the next."""
        if tokens.shape != (self.batch,):
            raise ValueError(f"tokens must have shape [{self.batch}], not {list(tokens.shape)}")
        return self.model(tokens[:, None], inference_params=self.cache).logits[:, 0]

    def read(self, tokens: Int[Tensor, "batch length"]) -> Float[Tensor, "batch length vocab"]:
        """Step through the tokens, and return the logits after each."""
        return torch.stack([self.step(column) for column in tokens.unbind(1)], dim=1)


@torch.no_grad()
def perplexity(model: Any, ids: Sequence[int], window: int = 1024) -> float:
    """Return the perplexity of all tokens but the first, in windows that start with no state."""
    if len(ids) < 2 or window < 1:
        raise ValueError("perplexity needs at least two tokens, and a window of at least one")
    tokens, loss = torch.tensor(ids, device=model.lm_head.weight.device), 0.0
    for inputs, targets in zip(tokens[:-1].split(window), tokens[1:].split(window), strict=True):
        logits = model(inputs[None]).logits[0].float()
        loss += F.cross_entropy(logits, targets, reduction="sum").item()
    return math.exp(loss / (len(ids) - 1))
