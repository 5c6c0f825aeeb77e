"""Batching: requests of any lengths become one rectangle, with padding on the left."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


def pad(
    requests: Sequence[Int[Tensor, " tokens"]],
) -> tuple[Int[Tensor, "batch longest"], Bool[Tensor, "batch longest"]]:
    """Return the padded tokens, and which of them are real. The others can have any value."""
    lengths = torch.tensor([len(request) for request in requests])
    longest = int(lengths.max())
    ends = lengths.cumsum(0)[:, None]
    index = ends - longest + torch.arange(longest)  # into all the requests, laid end to end
    real = index >= ends - lengths[:, None]
    return torch.cat(list(requests))[index.clamp(min=0)], real


def unpad(
    logits: Float[Tensor, "batch longest vocabulary"], requests: Sequence[Int[Tensor, " tokens"]]
) -> list[Float[Tensor, "tokens vocabulary"]]:
    """Return each request's own part of the result."""
    return [row[-len(request) :] for row, request in zip(logits, requests, strict=True)]
