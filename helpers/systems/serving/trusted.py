"""What the stack must compute: float32 throughout, with no padding, no cache and no kernels."""

from pathlib import Path

import torch
from jaxtyping import Float, Int
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import silu

from helpers.systems.serving.toy_checkpoint import (
    EPSILON,
    HEAD_WIDTH,
    HEADS,
    HIDDEN,
    LAYERS,
    VOCABULARY,
    WIDTH,
)

Hidden = Float[Tensor, "batch tokens width"]
Angles = Float[Tensor, "batch 1 tokens pairs"]


def rms_norm(
    x: Float[Tensor, "rows width"], weight: Float[Tensor, " width"]
) -> Float[Tensor, "rows width"]:
    """Return RMSNorm: each row over its root mean square, times a weight for each column."""
    return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * weight


def swiglu(
    gate: Float[Tensor, "rows width"], up: Float[Tensor, "rows width"]
) -> Float[Tensor, "rows width"]:
    """Return the MLP's activation."""
    return silu(gate) * up


def probabilities(
    logits: Float[Tensor, " vocabulary"], temperature: float, top_p: float
) -> Float[Tensor, " vocabulary"]:
    """Apply the temperature, then keep the fewest best tokens whose total reaches `top_p`."""
    full = (logits.double() / temperature).softmax(-1)
    kept = torch.zeros_like(full)
    for token in full.argsort(descending=True):
        kept[token] = full[token]
        if kept.sum() >= top_p:
            break
    return kept / kept.sum()


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Hidden) -> Hidden:
        return rms_norm(x.flatten(0, 1), self.weight).view_as(x)


class Rotary(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.zeros(HEAD_WIDTH // 2))

    def forward(self, positions: Int[Tensor, "batch tokens"]) -> Angles:
        return positions[:, None, :, None] * self.frequencies


def rotate(x: Float[Tensor, "batch heads tokens head"], angles: Angles) -> Tensor:
    """Apply RoPE."""
    a, b = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Hidden, angles: Angles) -> Hidden:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        scores = rotate(q, angles) @ rotate(k, angles).mT / HEAD_WIDTH**0.5
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(later, -torch.inf).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Hidden) -> Hidden:
        gate, up = self.gate_up(x).flatten(0, 1).chunk(2, dim=-1)
        return self.down(swiglu(gate, up).unflatten(0, x.shape[:2]))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(), Attention()
        self.mlp_norm, self.mlp = Norm(), MLP()

    def forward(self, x: Hidden, angles: Angles) -> Hidden:
        x = x + self.attention(self.attention_norm(x), angles)
        return x + self.mlp(self.mlp_norm(x))


class Reference(nn.Module):
    """The model of a checkpoint, for rows of equal length."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            self.embedding, self.rotary = nn.Embedding(VOCABULARY, WIDTH), Rotary()
            self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
            self.final_norm, self.head = Norm(), nn.Linear(WIDTH, VOCABULARY)
        self.load_state_dict(load_file(checkpoint))
        self.requires_grad_(False).eval()

    def forward(
        self, tokens: Int[Tensor, "batch tokens"]
    ) -> Float[Tensor, "batch tokens vocabulary"]:
        x = self.embedding(tokens)
        angles = self.rotary(torch.arange(tokens.shape[1]).expand_as(tokens))
        for layer in self.layers:
            x = layer(x, angles)
        return self.head(self.final_norm(x))

    def score(self, request: Int[Tensor, " tokens"]) -> Float[Tensor, "tokens vocabulary"]:
        """Return one request's logits."""
        return self(request[None])[0]

    def decode(
        self, tokens: Int[Tensor, "batch total"], prompt: int
    ) -> list[Float[Tensor, "batch vocabulary"]]:
        """Return the logits after the first `prompt` tokens, and after each later one."""
        return list(self(tokens)[:, prompt - 1 :].unbind(1))
