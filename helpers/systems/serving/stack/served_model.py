"""The model: a small transformer that computes in float32, whatever its weights are held in."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from helpers.systems.serving.stack.block_kernels import rms_norm, swiglu
from helpers.systems.serving.stack.kv_cache import Cache, Heads
from helpers.systems.serving.toy_checkpoint import (
    HEAD_WIDTH,
    HEADS,
    HIDDEN,
    LAYERS,
    VOCABULARY,
    WIDTH,
)

Hidden = Float[Tensor, "batch tokens width"]
Angles = Float[Tensor, "batch 1 tokens pairs"]
Mask = Bool[Tensor, "batch 1 tokens slots"]


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Hidden) -> Hidden:
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(x.float(), self.weight.float(), bias)


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(VOCABULARY, WIDTH))

    def forward(self, tokens: Int[Tensor, "batch tokens"]) -> Hidden:
        return nn.functional.embedding(tokens, self.weight.float())


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Hidden) -> Hidden:
        return rms_norm(x.flatten(0, 1), self.weight.float()).view_as(x)


class Rotary(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.zeros(HEAD_WIDTH // 2))

    def forward(self, positions: Int[Tensor, "batch tokens"]) -> Angles:
        angles = positions[:, None, :, None] * self.frequencies.float()
        return angles.float()


def rotate(x: Heads, angles: Angles) -> Heads:
    a, b = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


def visible(real: Bool[Tensor, "batch slots"], count: int) -> Mask:
    """Which slots each of the last `count` tokens may look at. Padding sees only itself."""
    key = torch.arange(real.shape[1])
    query = key[-count:, None]
    allowed = (key <= query) & real[:, None, None, :]
    return allowed | (key == query)


class Attention(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.qkv, self.out = Linear(WIDTH, 3 * WIDTH, bias=True), Linear(WIDTH, WIDTH)

    def forward(self, x: Hidden, angles: Angles, mask: Mask, cache: Cache | None) -> Hidden:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        q, k = rotate(q, angles), rotate(k, angles)
        if cache is not None:
            k, v = cache.extend(self.index, k, v)
        scores = q @ k.mT / HEAD_WIDTH**0.5
        mixed = scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up, self.down = Linear(WIDTH, 2 * HIDDEN), Linear(HIDDEN, WIDTH)

    def forward(self, x: Hidden) -> Hidden:
        gate, up = self.gate_up(x).flatten(0, 1).chunk(2, dim=-1)
        hidden = swiglu(gate, up)
        return self.down(hidden.unflatten(0, x.shape[:2]))


class Layer(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(), Attention(index)
        self.mlp_norm, self.mlp = Norm(), MLP()

    def forward(self, x: Hidden, angles: Angles, mask: Mask, cache: Cache | None) -> Hidden:
        x = x + self.attention(self.attention_norm(x), angles, mask, cache)
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.rotary = Embedding(), Rotary()
        self.layers = nn.ModuleList(Layer(index) for index in range(LAYERS))
        self.final_norm, self.head = Norm(), Linear(WIDTH, VOCABULARY, bias=True)

    def forward(
        self,
        tokens: Int[Tensor, "batch tokens"],
        real: Bool[Tensor, "batch tokens"] | None = None,
        cache: Cache | None = None,
    ) -> Float[Tensor, "batch tokens vocabulary"]:
        """Return the logits. `real` is false for padding. The tokens follow any in the cache."""
        real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real
        positions, real = (real.cumsum(1) - 1, real) if cache is None else cache.admit(real)
        x, angles = self.embedding(tokens), self.rotary(positions)
        mask = visible(real, tokens.shape[1])
        for layer in self.layers:
            x = layer(x, angles, mask, cache)
        return self.head(self.final_norm(x))
