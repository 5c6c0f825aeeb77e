"""Match the tensors of two sets by their values: as they are, or in another layout."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import permutations
from typing import TypeVar

import torch
from jaxtyping import Float64
from torch import Tensor

from helpers.numerics.distances import distance
from helpers.numerics.tensors import as_tensor, bits, coarsest, is_fp8
from helpers.numerics.tolerance import allowance
from helpers.numerics.trace.store import StoredTensor

CLOSE_ULPS = 12  # values this close, or within CLOSE, are taken to be the same tensor
CLOSE = 1e-3
SAMPLES = 256
MOST_AXES = 5  # of a stacked KV cache without its batch axis; more are tried in one order only
Key = TypeVar("Key", bound=Hashable)
Parts = Mapping[str, StoredTensor]


def signature(values: Tensor | StoredTensor) -> Hashable:
    """Return what two tensors must share to be comparable: the shape, and the kind of number."""
    return values.shape, values.dtype.is_floating_point, values.dtype.is_complex


def are_close(ours: Tensor | StoredTensor, theirs: Tensor | StoredTensor) -> bool:
    """Return whether two tensors are the same one but for rounding."""
    if signature(ours) != signature(theirs):
        return False
    if ours is theirs:
        return True
    dtype = coarsest([ours.dtype, theirs.dtype])
    limit = max(CLOSE, allowance(dtype, 1 if is_fp8(dtype) else CLOSE_ULPS))
    a, b = (x.load() if isinstance(x, StoredTensor) else x for x in (ours, theirs))
    return distance(b.reshape(1, -1), a.reshape(1, -1)).whole <= limit


def match_parts(ours: Parts, theirs: Parts, by_path: bool) -> dict[str, str]:
    """Pair the parts of two results: by path, then by values, then in order by shape.

    Where one path holds two shapes, a part that has the right shape is preferred.
    """
    paths = {}
    if by_path:
        paths = {p: p for p in ours if p in theirs and signature(ours[p]) == signature(theirs[p])}

    def unpaired() -> tuple[Parts, Parts]:
        mine = {path: x for path, x in ours.items() if path not in paths}
        return mine, {path: x for path, x in theirs.items() if path not in paths.values()}

    paths |= match_by_value(*unpaired())
    if not by_path and paths:
        return paths
    for path, values in unpaired()[0].items():
        if same := [
            other for other, x in unpaired()[1].items() if signature(x) == signature(values)
        ]:
            paths[path] = same[0]
    mine, others = unpaired()
    if by_path and len(ours) == len(theirs) == len(mine) == 1:
        return dict(zip(mine, others, strict=True))
    return paths | {path: path for path in mine if by_path and path in others}


def match_inputs(ours: Parts, theirs: Parts) -> dict[str, str]:
    """Pair the inputs of two calls: by path if the values agree, then by values, then by path."""
    signatures = [signature(x) for x in (*ours.values(), *theirs.values())]
    paths = {}
    for path, values in ours.items():
        if path in theirs and signature(values) == signature(theirs[path]):
            has_no_rival = signatures.count(signature(values)) == 2  # so nothing need be read
            if has_no_rival or are_close(values, theirs[path]):
                paths[path] = path
    paths |= match_by_value(
        *({p: x for p, x in s.items() if p not in paths} for s in (ours, theirs))
    )
    free = theirs.keys() - paths.values()
    paths |= {path: path for path in ours if path not in paths and path in free}
    return {path: paths[path] for path in ours if path in paths}


def match_by_value(
    ours: Mapping[Key, StoredTensor], theirs: Mapping[Key, StoredTensor]
) -> dict[Key, Key]:
    """Pair tensors that are the same but for rounding. The closest go first, and ties in order."""
    groups: dict[Hashable, tuple[list[Key], list[Key]]] = defaultdict(lambda: ([], []))
    for side, tensors in enumerate((ours, theirs)):
        for key, values in tensors.items():
            if values.numel():
                groups[signature(values)][side].append(key)
    pairs: dict[Key, Key] = {}
    for mine, others in groups.values():
        if not (mine and others):
            continue
        a = torch.stack([_sample(ours[key].load()) for key in mine])
        b = torch.stack([_sample(theirs[key].load()) for key in others])
        gaps = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
        gaps = (gaps / a.norm(dim=1, keepdim=True)).nan_to_num(0.0)
        taken: set[Key] = set()
        candidates = (gaps < 0.5).nonzero()
        for row, column in candidates[gaps[gaps < 0.5].argsort(stable=True)].tolist():
            key, twin = mine[row], others[column]
            if key not in pairs and twin not in taken and are_close(ours[key], theirs[twin]):
                pairs[key] = twin
                taken.add(twin)
    return pairs


def unmatched_in_any_layout(ours: Parts, theirs: Parts) -> tuple[list[str], list[str]]:
    """Return each side's paths whose values the other has not, transposed, reshaped or stacked."""
    left = dict(ours), dict(theirs)
    for wholes, pieces in (left, left[::-1]):
        for path in list(wholes):
            if found := _pieces_of(wholes[path], pieces):
                del wholes[path]
                for piece in found:
                    del pieces[piece]
    return list(left[0]), list(left[1])


def _pieces_of(whole: StoredTensor, pieces: Parts) -> list[str]:
    """Return the paths of the equally large pieces that make up `whole`, or none."""
    for size in {x.numel() for x in pieces.values() if whole.numel() % x.numel() == 0}:
        candidates = {path: _flattened(x) for path, x in pieces.items() if x.numel() == size}
        if whole.numel() // size > len(candidates):
            continue
        for layout in _layouts(whole.load().squeeze()):
            rows = {str(n): StoredTensor.of(row) for n, row in enumerate(layout.reshape(-1, size))}
            if len(pairs := match_by_value(rows, candidates)) == len(rows):
                return list(pairs.values())
    return []


def _flattened(stored: StoredTensor) -> StoredTensor:
    return StoredTensor(torch.Size([stored.numel()]), stored.dtype, lambda: stored.load().flatten())


def _layouts(values: Tensor) -> Iterator[Tensor]:
    if values.ndim > MOST_AXES:
        return iter([values])
    return map(values.permute, permutations(range(values.ndim)))


def _sample(values: Tensor) -> Float64[Tensor, " samples"]:
    flat = as_tensor(values).reshape(-1)
    generator = torch.Generator().manual_seed(0)
    places = torch.randint(len(flat), (SAMPLES,), generator=generator, device="cpu")
    picked = bits(flat)[places.to(flat.device)].cpu()  # a GPU cannot index every dtype
    return picked.view(flat.dtype).double().nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
