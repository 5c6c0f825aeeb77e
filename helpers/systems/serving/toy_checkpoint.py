"""The sizes of a tiny language model, and a checkpoint of seeded weights for it."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

VOCABULARY = 96
WIDTH = 48
HEADS = 4
HEAD_WIDTH = WIDTH // HEADS
HIDDEN = 80
LAYERS = 3
EPSILON = 1e-6
LARGE = 2.0**16


def write_checkpoint(path: Path, seed: int) -> None:
    """Write seeded weights, with matrices in bfloat16 and vectors in float32.

    As in many trained models, one layer works with much larger numbers than the others.
    """
    generator = torch.Generator().manual_seed(seed)

    def vector(size: int, mean: float) -> Tensor:
        return mean + 0.3 * torch.randn(size, generator=generator)

    def matrix(rows: int, columns: int, gain: float = 1.0) -> Tensor:
        return (gain * torch.randn(rows, columns, generator=generator) / columns**0.5).bfloat16()

    tensors = {
        "embedding.weight": matrix(VOCABULARY, WIDTH, gain=WIDTH**0.5),
        "rotary.frequencies": 1000 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH),
        "final_norm.weight": vector(WIDTH, 1),
        "head.weight": matrix(VOCABULARY, WIDTH),
        "head.bias": vector(VOCABULARY, 0),
    }
    large_layer = int(torch.randint(LAYERS, (), generator=generator))
    for index in range(LAYERS):
        gain = LARGE if index == large_layer else 1.0
        layer = {
            "attention_norm.weight": vector(WIDTH, 1),
            "attention.qkv.weight": matrix(3 * WIDTH, WIDTH),
            "attention.qkv.bias": vector(3 * WIDTH, 0),
            "attention.out.weight": matrix(WIDTH, WIDTH),
            "mlp_norm.weight": vector(WIDTH, 1),
            "mlp.gate_up.weight": torch.cat([matrix(HIDDEN, WIDTH), matrix(HIDDEN, WIDTH, gain)]),
            "mlp.down.weight": matrix(WIDTH, HIDDEN, 1 / gain),
        }
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
    save_file(tensors, path)
