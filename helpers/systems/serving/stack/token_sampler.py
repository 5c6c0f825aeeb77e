"""The sampler: temperature, then top-p, then one draw for each row."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def sample(
    logits: Float[Tensor, "batch vocabulary"], temperature: float, top_p: float
) -> Int[Tensor, " batch"]:
    """Draw a token for each row, from PyTorch's random numbers."""
    if not (temperature > 0 and 0 < top_p <= 1):
        raise ValueError("temperature must be above 0, and top_p above 0 and at most 1")
    ranked, tokens = logits.sort(dim=-1, descending=True)
    chances = (ranked / temperature).softmax(-1)
    ahead = chances.cumsum(-1) - chances
    kept = chances * (ahead < top_p)
    # A race: each token waits for a random time, which its chance shortens. The first one wins.
    waits = torch.empty_like(kept).exponential_()
    winners = (kept / waits.clamp(min=1e-30)).argmax(-1, keepdim=True)
    return tokens.gather(-1, winners)[:, 0]
