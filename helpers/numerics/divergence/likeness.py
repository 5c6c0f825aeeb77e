"""Find the tensors of two sets that are the same but for rounding."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from helpers.numerics.distances import distance
from helpers.numerics.tensors import as_tensor, coarsest, is_fp8
from helpers.numerics.tolerance import allowance

ALIKE_STEPS = 12  # values this close, or within ALIKE, are taken to be the same tensor
ALIKE = 1e-3
SAMPLES = 256
Key = TypeVar("Key", bound=Hashable)


def matched(ours: dict[str, Tensor], theirs: dict[str, Tensor], by_name: bool) -> dict[str, str]:
    """Pair the parts of two results: by path, then by values, then in order by shape.

    Where one path holds two shapes, a part that has the right shape is preferred.
    """
    paths = {
        p: p for p in ours if by_name and p in theirs and kind_of(ours[p]) == kind_of(theirs[p])
    }

    def left() -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        mine = {path: x for path, x in ours.items() if path not in paths}
        return mine, {path: x for path, x in theirs.items() if path not in paths.values()}

    paths |= alike(*left())
    if not by_name and paths:
        return paths
    for path, values in left()[0].items():
        if same := [other for other, x in left()[1].items() if kind_of(x) == kind_of(values)]:
            paths[path] = same[0]
    mine, others = left()
    if by_name and len(ours) == len(theirs) == len(mine) == 1:
        return dict(zip(mine, others, strict=True))
    return paths | {path: path for path in mine if by_name and path in others}


def alike(
    ours: Mapping[Key, Tensor],
    theirs: Mapping[Key, Tensor],
    prefer_same_key: bool = False,
) -> dict[Key, Key]:
    """Pair tensors that are the same but for rounding. The closest go first, and ties in order."""
    pairs = {}
    if prefer_same_key:
        pairs = {key: key for key in ours if key in theirs and are_alike(ours[key], theirs[key])}
    groups: dict[Hashable, tuple[list[Key], list[Key]]] = defaultdict(lambda: ([], []))
    for side, tensors in enumerate((ours, theirs)):
        for key, values in tensors.items():
            if key not in pairs and values.numel():
                groups[kind_of(values)][side].append(key)
    for mine, others in groups.values():
        if not (mine and others):
            continue
        samples = [
            torch.stack([_sample(t[k]) for k in keys])
            for t, keys in ((ours, mine), (theirs, others))
        ]
        gaps = torch.cdist(samples[0], samples[1], compute_mode="donot_use_mm_for_euclid_dist")
        gaps = (gaps / samples[0].norm(dim=1, keepdim=True)).nan_to_num(0.0)
        taken: set[Key] = set()
        close = (gaps < 0.5).nonzero()
        for row, column in close[gaps[gaps < 0.5].argsort(stable=True)].tolist():
            key, twin = mine[row], others[column]
            if key not in pairs and twin not in taken and are_alike(ours[key], theirs[twin]):
                pairs[key] = twin
                taken.add(twin)
    return pairs


def are_alike(ours: Tensor, theirs: Tensor) -> bool:
    if kind_of(ours) != kind_of(theirs):
        return False
    dtype = coarsest([ours.dtype, theirs.dtype])
    limit = max(ALIKE, allowance(dtype, 1 if is_fp8(dtype) else ALIKE_STEPS))
    return distance(theirs.reshape(1, -1), ours.reshape(1, -1)).whole <= limit


def kind_of(values: Tensor) -> Hashable:
    return values.shape, values.is_floating_point(), values.is_complex()


def _sample(values: Tensor) -> Tensor:
    flat = as_tensor(values).reshape(-1)
    places = torch.randint(len(flat), (SAMPLES,), generator=torch.Generator().manual_seed(0))
    wide = flat.float() if flat.itemsize == 1 else flat
    return wide[places.to(flat.device)].double().nan_to_num(0, 0, 0).clamp(-1e4, 1e4).cpu()
