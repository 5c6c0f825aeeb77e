"""The NVFP4 product's speed on a GPU, as a multiple of cuBLAS's on BF16 weights.

    python -m tests.benchmarks.w4a16            beside PyTorch's 4-bit kernel and the floor
    python -m tests.benchmarks.w4a16 --tiles    each candidate tile, to choose among them

Every contender cycles through copies of its weight, so that none stays in the cache. A product is
checked against float64, and for the same bits twice, before it is timed.
"""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from helpers import compare
from helpers.checkpoints import fp4
from helpers.performance.timing import graphed, time_calls
from helpers.systems.deepseek_v4.int4 import to_int4
from helpers.systems.deepseek_v4.w4a16 import TILES, WIDE_TILE, Plan, Tile, nvfp4_matmul

DEVICE = "cuda"
SHAPES = [(7168, 16384), (14336, 4096), (4096, 4096)]
# Powers of two flatter a tiled kernel, so each is followed by the worst count, one more.
TOKENS = [1, 4, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 384, 385, 512]
CYCLE_BYTES = 256 * 2**20  # five times an H100's cache
ROUNDS = 3
# As many are said to be resident as an H100's registers and shared memory hold.
REGROUPED = [
    Tile(*sizes, regrouped=True)
    for sizes in [
        *[(32, 128, 4, 2, 256, 3), (32, 128, 4, 3, 128, 4), (32, 128, 8, 2, 128, 5)],
        *[(32, 256, 8, 1, 256, 3), (32, 64, 4, 4, 128, 4)],
        *[(64, 128, 4, 2, 128, 4), (64, 128, 8, 2, 128, 4), (64, 256, 8, 1, 128, 5)],
        *[(128, 128, 8, 1, 128, 4), (128, 256, 8, 1, 128, 4), (128, 64, 4, 2, 128, 3)],
        (256, 128, 8, 1, 128, 3),
    ]
]


class Weights:
    """One random matrix in each format."""

    def __init__(self, rows, columns):
        packed = fp4.encode(torch.randn(rows, columns, device=DEVICE))
        self.rows, self.columns, self.exact = rows, columns, packed.decode().double()
        self.bytes = packed.codes.nbytes + packed.scales.nbytes
        copies = range(math.ceil(CYCLE_BYTES / self.bytes))
        parts = packed.codes, packed.scales, packed.global_scale
        self.nvfp4 = [fp4.NVFP4(*(part.clone() for part in parts)) for _ in copies]
        self.bf16 = [self.exact.bfloat16() for _ in copies]
        self.int4 = [to_int4(self.exact) for _ in copies]

    def activations(self, tokens):
        return torch.randn(tokens, self.columns, device=DEVICE).bfloat16()

    def checked(self, x, product, copies, limit=2**-8):
        """A call that multiplies by each copy. It is first seen to be right, and repeatable."""
        first, second = (product(x, copy) for copy in (copies[0], copies[-1]))
        error = compare(first, x.double() @ self.exact.T).rel_l2
        assert error <= limit and compare(first, second).same_bits, f"{list(x.shape)}: {error}"
        return lambda: [product(x, copy) for copy in copies]

    def times(self, x, calls, graph=True):
        """Seconds for one product, by each of the calls and by cuBLAS."""
        calls = {"cuBLAS": lambda: [x @ copy.T for copy in self.bf16], **calls}
        if graph:
            calls = {name: graphed(call, ROUNDS) for name, call in calls.items()}
        found = time_calls(calls, repeats=7, per=len(self.bf16) * (ROUNDS if graph else 1))
        return {name: timing.median for name, timing in found.items()}


def bytes_a_second():
    words = torch.randn(CYCLE_BYTES, device=DEVICE)
    return words.nbytes / time_calls({"read": graphed(words.sum, 4)}, per=4)["read"].median


def row(label, times):
    base = times.pop("cuBLAS")
    ratios = "  ".join(f"{name} {base / time:.2f}" for name, time in times.items())
    print(f"{label:>12}  cuBLAS {1e6 * base:5.1f} µs  {ratios}", flush=True)


def beside_rivals(weights):
    floor = {"reading alone": weights.bytes / bytes_a_second()}
    for tokens, graph in [(4, False), *((tokens, True) for tokens in TOKENS)]:
        x = weights.activations(tokens)
        calls = {
            "ours": weights.checked(x, nvfp4_matmul, weights.nvfp4),
            "int4": weights.checked(x, lambda x, w: w.matmul(x), weights.int4, limit=0.15),
        }
        row(f"{tokens}{'' if graph else ', no graph'}", weights.times(x, calls, graph) | floor)


def candidate(weights, x, tile):
    cores = torch.cuda.get_device_properties().multi_processor_count
    try:
        plan = Plan(x.shape, weights.rows, tile, cores, x.is_cuda)
        return weights.checked(x, plan, weights.nvfp4)
    except (OutOfResources, AssertionError) as error:
        print(f"left out {tile}: {error}")
        return None


def among_tiles(weights):
    for tokens in (count for count in TOKENS if count > 8):
        x = weights.activations(tokens)
        everything = (*TILES, WIDE_TILE, *REGROUPED)
        tiles = [tile for tile in everything if tokens / 8 < tile.tokens < 4 * tokens]
        with ThreadPoolExecutor() as pool:  # the first calls compile
            calls = pool.map(partial(candidate, weights, x), tiles)
        names = ("/".join(str(int(size)) for size in tile) for tile in tiles)
        times = weights.times(x, {n: call for n, call in zip(names, calls, strict=True) if call})
        row(tokens, dict(sorted(times.items(), key=lambda item: item[1])))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiles", action="store_true")
    measure = among_tiles if parser.parse_args().tiles else beside_rivals
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    torch.manual_seed(0)
    for shape in SHAPES:
        print(f"{shape[0]} x {shape[1]} on {torch.cuda.get_device_name()}, by tokens")
        measure(Weights(*shape))


if __name__ == "__main__":
    main()
