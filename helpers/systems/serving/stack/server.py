"""The server, which joins the parts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from jaxtyping import Float, Int
from torch import Tensor

from helpers.systems.serving.stack.batcher import pad, unpad
from helpers.systems.serving.stack.block_kernels import rms_norm, swiglu
from helpers.systems.serving.stack.kv_cache import Cache
from helpers.systems.serving.stack.token_sampler import sample
from helpers.systems.serving.stack.weight_loader import load

Requests = Sequence[Int[Tensor, " tokens"]]


class Server:
    """Serves one checkpoint. Each part is an attribute, so that it can be tested alone."""

    pad = staticmethod(pad)
    rms_norm = staticmethod(rms_norm)
    swiglu = staticmethod(swiglu)
    sample = staticmethod(sample)

    def __init__(self, checkpoint: Path) -> None:
        self.model = load(checkpoint)
        self.cache = Cache()

    def score(self, requests: Requests) -> list[Float[Tensor, "tokens vocabulary"]]:
        """Return each request's logits, from one batch."""
        return unpad(self._prefill(requests), requests)

    def decode(
        self, tokens: Int[Tensor, "batch total"], prompt: int
    ) -> Iterator[Float[Tensor, "batch vocabulary"]]:
        """Yield the logits after the first `prompt` tokens, and after each decode step."""
        yield self._prefill(list(tokens[:, :prompt]))[:, -1]
        for column in range(prompt, tokens.shape[1]):
            yield self.model(tokens[:, column, None], cache=self.cache)[:, -1]

    def generate(
        self, requests: Requests, steps: int, temperature: float = 0.7, top_p: float = 0.9
    ) -> Int[Tensor, "batch steps"]:
        """Return the next `steps` tokens of each request."""
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}")
        drawn = [sample(self._prefill(requests)[:, -1], temperature, top_p)]
        while len(drawn) < steps:
            logits = self.model(drawn[-1][:, None], cache=self.cache)
            drawn.append(sample(logits[:, -1], temperature, top_p))
        return torch.stack(drawn, dim=1)

    def _prefill(self, requests: Requests) -> Float[Tensor, "batch longest vocabulary"]:
        if not len(requests) or any(r.ndim != 1 or not len(r) for r in requests):
            raise ValueError("a batch is a list of requests, each a vector of one or more ids")
        self.cache.reset()
        return self.model(*pad(requests), self.cache)
