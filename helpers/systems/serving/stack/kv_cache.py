"""The KV cache: one pool of memory, which each batch uses in turn."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from helpers.systems.serving.toy_checkpoint import HEAD_WIDTH, HEADS, LAYERS

ROWS, SLOTS = 16, 128
Heads = Float[Tensor, "batch heads tokens head"]


class Cache:
    def __init__(self) -> None:
        shape = LAYERS, ROWS, HEADS, SLOTS, HEAD_WIDTH
        self.keys = torch.zeros(shape, dtype=torch.float32)
        self.values = torch.zeros(shape, dtype=torch.float32)
        self.real = torch.zeros(ROWS, SLOTS, dtype=torch.bool)
        self.reset()

    def reset(self) -> None:
        """Begin a new batch."""
        self.start = self.end = 0
        self.seen = torch.zeros(ROWS, 1, dtype=torch.long)

    def admit(
        self, real: Bool[Tensor, "batch tokens"]
    ) -> tuple[Int[Tensor, "batch tokens"], Bool[Tensor, "batch slots"]]:
        """Take slots for new tokens. Gives their positions, and which slots so far are real."""
        batch, count = real.shape
        if batch > ROWS or self.end + count > SLOTS:
            raise ValueError(f"the cache holds at most {ROWS} requests of {SLOTS} tokens")
        self.start, self.end = self.end, self.end + count
        self.real[:batch, self.start : self.end] = real
        positions = self.seen[:batch] + real.cumsum(1) - 1
        self.seen[:batch] += real.sum(1, keepdim=True)
        return positions, self.real[:batch, : self.end]

    def extend(self, layer: int, k: Heads, v: Heads) -> tuple[Heads, Heads]:
        """Store the new tokens' keys and values. Gives those of all the tokens so far."""
        keys, values = self.keys[layer, : len(k)], self.values[layer, : len(v)]
        keys[:, :, self.start : self.end] = k
        values[:, :, self.start : self.end] = v
        return keys[:, :, : self.end].float(), values[:, :, : self.end].float()
