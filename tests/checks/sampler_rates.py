"""Correct and buggy samplers. Run as a script, it measures the tables in the manual."""

import sys

import numpy as np
import torch

from helpers import check_sampler


def zipf(size, exponent=1.1):
    p = np.random.default_rng(0).permutation(np.arange(1.0, size + 1) ** -exponent)
    return p / p.sum()


def sampler(weights, rng):
    edges = np.cumsum(np.asarray(weights, dtype=float))
    return lambda n: np.searchsorted(edges, rng.random(n) * edges[-1], side="right")


def correct_samplers():
    """The probabilities that a sampler uses, and those that are passed to the check."""
    tail, peaked = zipf(2000), np.r_[1 - 1e-4, np.full(50, 2e-6)]
    rounded = torch.tensor(tail).bfloat16()
    return {
        "a coin": ([0.5, 0.5], [0.5, 0.5]),
        "5 tokens": (zipf(5), zipf(5)),
        "one-hot": ([0, 1, 0], [0, 1, 0]),
        "very peaked": (peaked, peaked),
        "2,000 equal tokens": (zipf(2000, 0), zipf(2000, 0)),
        "a long tail": (tail, tail),
        "rounded to bfloat16": (tail, rounded),
        "drawn from bfloat16": (rounded.double().numpy(), rounded),
    }


def buggy_samplers(p, rng):
    """Each bug's sampler, and a finding that it must get."""
    ids, rank = np.arange(len(p)), np.argsort(np.argsort(-p))
    right, rare = sampler(p, rng), p < 1e-5

    def scaled(which, factor):
        return sampler(p * np.where(which, factor, 1), rng)

    def copies_rows(n):
        drawn = right(n)
        drawn[1::100] = drawn[::100]
        return drawn

    def copies_anywhere(n):
        drawn = right(n - n // 10)
        return rng.permutation(np.r_[drawn, drawn[: n // 10]])

    def bfloat16_noise(n):
        noise = torch.from_numpy(rng.random(n)).bfloat16().double().numpy()
        return np.searchsorted(np.cumsum(p)[:-1], noise)

    coin = np.random.default_rng(1).choice([0.6, 1.4], len(p))
    return {
        "temperature 1.01": (sampler(p ** (1 / 1.01), rng), "head-or-tail"),
        "top-k 50": (scaled(rank >= 50, 0), "head-or-tail"),
        "top-p 0.999": (scaled(np.cumsum(np.sort(p)[::-1])[rank] > 0.999, 0), "head-or-tail"),
        "uniform noise in bfloat16": (bfloat16_noise, "too-seldom"),
        "the likeliest token 4% too often": (scaled(rank == 0, 1.04), "too-often"),
        "the token ranked 500 never": (scaled(rank == 499, 0), "too-seldom"),
        "the rarest token once in 10,000": (sampler(p + 1e-4 * (p == p.min()), rng), "too-often"),
        "ids off by one": (lambda n: (right(n) + 1) % len(p), "too-often"),
        "all rare tokens 4% too often": (scaled(rare, 1.04), "head-or-tail"),
        "8,000 ids' rare tokens 15% too often": (
            scaled(rare & (ids >= 50_000) & (ids < 58_000), 1.15),
            "id-range",
        ),
        "the last 256 ids never": (scaled(ids >= len(p) - 256, 0), "id-range"),
        "rare tokens 40% up or down at random": (scaled(rare, coin), "scattered"),
        "the same seed in each call": (
            lambda n: sampler(p, np.random.default_rng(7))(n),
            "repeats",
        ),
        "noise that repeats after 3,001 draws": (lambda n: np.resize(right(3001), n), "repeats"),
        "1 draw in 10 copies any other": (copies_anywhere, "repeats"),
        "1 row in 100 copies its neighbour": (copies_rows, "repeats"),
    }


def faint_bugs(p, rng):
    """Bugs at or past the edge of what the default number of draws can see."""
    rare, coin = p < 1e-5, np.random.default_rng(1).choice([0.7, 1.3], len(p))
    return {
        "rare tokens 30% up or down at random": sampler(p * np.where(rare, coin, 1), rng),
        "temperature 1.003": sampler(p ** (1 / 1.003), rng),
        "the token ranked 2,000 never": sampler(p * (p != np.sort(p)[-2000]), rng),
    }


def failures(draw, probabilities, trials, **options):
    return sum(not check_sampler(draw, probabilities, **options).ok for _ in range(trials))


if __name__ == "__main__":
    trials, rng, p = int(sys.argv[1]), np.random.default_rng(0), zipf(128_000)
    for name, (true, target) in correct_samplers().items():
        counts = [
            failures(sampler(true, rng), target, n, draws=2000, false_alarm_rate=rate)
            for n, rate in [(25 * trials, 1e-3), (10 * trials, 0.2)]
        ]
        print(name, *counts, sep=" | ", flush=True)
    true = zipf(5)
    bias = check_sampler(sampler(true, rng), true, draws=2000).smallest_bias
    for shift in (bias, -bias):
        moved = np.where(true == true.max(), true + shift, true * (1 - shift / (1 - true.max())))
        found = failures(sampler(moved, rng), true, 25 * trials, draws=2000)
        print(f"the smallest bias, {shift:.3f}", found, sep=" | ")
    print("right, 128,000 tokens", failures(sampler(p, rng), p, 2 * trials), sep=" | ")
    bugs = {name: draw for name, (draw, _) in buggy_samplers(p, rng).items()}
    for name, draw in (bugs | faint_bugs(p, rng)).items():
        print(name, failures(draw, p, trials), sep=" | ", flush=True)
