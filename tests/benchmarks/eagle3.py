"""The EAGLE-3 back end on a GPU.

    python -m tests.benchmarks.eagle3               its time over the floor's, full and ragged
    python -m tests.benchmarks.eagle3 --train 300   SpecForge's loss with three back ends

The floor is the projections and plain causal attention on the real tokens alone, already packed.
`tests/gpu/other_cards.py` checks the back end's results.
"""

import argparse
import time
from statistics import mean

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig

from helpers.performance.timing import time_calls
from helpers.systems.eagle3.attention import Eagle3Attention
from helpers.systems.eagle3.draft_training import Recipe, train_draft, train_target
from helpers.systems.eagle3.wrong_merge import WrongMerge

DEVICE, DTYPE, STEPS = "cuda", torch.bfloat16, 7
HEADS, KV_HEADS, DIM = 32, 8, 128
BATCHES = [[640] * 4, [2176] * 4, [2048, 900, 500, 300], [16384, 4000, 2000, 1000]]


def floor(layer, x, lengths):
    def attend(*qkv):
        by_head = (t.unflatten(-1, (-1, DIM)).transpose(1, 2) for t in qkv)
        out = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(2)

    qkv = [project(x) for project in (layer.q_proj, layer.k_proj, layer.v_proj)]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        if len(x) == len(lengths):
            return layer.o_proj(attend(*qkv))
        parts = map(attend, *(t.split(lengths, dim=1) for t in qkv))
        return layer.o_proj(torch.cat(list(parts), dim=1))


def training_step(layer, shape, forward):
    options = {"device": DEVICE, "dtype": DTYPE}
    inputs = [torch.randn(*shape, 2 * HEADS * DIM, **options) for _ in range(STEPS)]
    pulls = [torch.randn(*shape, HEADS * DIM, **options)] * STEPS
    leaves = [*(x.requires_grad_() for x in inputs), *layer.parameters()]
    return lambda: torch.autograd.grad(forward(inputs), leaves, pulls)


def over_the_floor(lengths):
    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    layer = Eagle3Attention(LlamaConfig(hidden_size=HEADS * DIM, **sizes)).to(DEVICE, DTYPE)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(DEVICE)

    def ours(inputs):
        cache = [[], []]
        return [layer(x, cache, mask) for x in inputs]

    real = mask.shape if mask.all() else (1, sum(lengths))
    calls = {
        "ours": training_step(layer, mask.shape, ours),
        "floor": training_step(layer, real, lambda xs: [floor(layer, x, lengths) for x in xs]),
    }
    taken, least = time_calls(calls, repeats=7).values()
    print(f"{lengths}: {taken}, floor {least}, {taken.median / least.median:.2f} times", flush=True)


def curves(recipe, updates):
    def show(name, curve):
        tenth = max(1, len(curve) // 10)
        means = (mean(curve[first : first + tenth]) for first in range(0, len(curve), tenth))
        seconds = time.monotonic() - began
        print(f"{name:>12} at {seconds:3.0f} s:", *(f"{one:.3f}" for one in means), flush=True)

    began = time.monotonic()
    target, curve = train_target(recipe, 3 * updates)
    show("target", curve)
    for name, kind in {"SpecForge": None, "ours": Eagle3Attention, "wrong": WrongMerge}.items():
        show(name, train_draft(recipe, target, updates, kind))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", type=int, metavar="UPDATES")
    updates = parser.parse_args().train
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    print(torch.cuda.get_device_name())
    if updates:
        curves(Recipe(DEVICE), updates)
    else:
        for lengths in BATCHES:
            over_the_floor(lengths)


if __name__ == "__main__":
    main()
