"""Find each tensor of a model in its checkpoint, whatever the loader did to names and shapes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from helpers.checkpoints.loader_rules import convert, stacks_experts, targets_of
from helpers.checkpoints.shards import DTYPES, PLAIN_DTYPES, Entry
from helpers.checks.precision.held import Held
from helpers.checks.precision.losses import PIECE, Values, can_hold, in_pieces, measure

HEAD = 64  # values that propose a pair, where the names do not


@dataclass
class Source:
    """The entries that make one tensor, by the pattern of the converter that took them."""

    entries: dict[str, list[Entry]] = field(default_factory=dict)
    converter: Any = None
    first: str = ""  # of the tensors that the converter makes
    model: Any = None

    @property
    def all(self) -> list[Entry]:
        return [entry for entries in self.entries.values() for entry in entries]

    def pieces(self, name: str, held: Tensor) -> Iterator[tuple[Values, Values]]:
        if self.converter is None:
            (entry,) = self.all
            _same_shape(entry.shape, held)
            for index, piece in enumerate(held.flatten().split(PIECE) if held.numel() else ()):
                yield _part(entry, index * PIECE, PIECE), piece.cpu()
            return
        parts, stored = [slice(None)], {DTYPES[entry.dtype] for entry in self.all}
        if self._stacks(len(held) if held.ndim else 0):
            parts = [slice(index, index + 1) for index in range(len(held))]
        for part in parts:
            made, theirs = self.convert(part)[name], held[part] if held.ndim else held
            _same_shape(made.shape, theirs)
            if not all(can_hold(made.dtype, dtype) for dtype in stored):
                raise ValueError("the loader's conversion rounds it, so its source is not known")
            yield from in_pieces(made, theirs)

    def convert(self, part: slice, read: Callable[[Entry], Tensor] = Entry.read) -> dict[str, Any]:
        by_name = {entry.name: entry for entry in self.all}
        keys = {p: [entry.name for entry in entries[part]] for p, entries in self.entries.items()}
        return convert(self.converter, self.first, self.model, keys, lambda k: read(by_name[k]))

    def _stacks(self, count: int) -> bool:
        """Return whether it stacks `count` experts, so that one can go at a time."""
        whole = all(len(entries) == count for entries in self.entries.values())
        return whole and stacks_experts(self.converter)


def by_name(
    entries: Mapping[str, Entry], held: Mapping[str, Held], model: Any
) -> dict[str, Source]:
    """The source of each tensor that the loader's rules, its name or its name's end identify."""
    found = _as_loaded(entries, held, model) if model is not None else {}
    used = {id(entry) for source in found.values() for entry in source.all}
    left = {key: entry for key, entry in entries.items() if id(entry) not in used}
    for key in [key for key in left if key in held and key not in found]:
        found[key] = Source({"": [left.pop(key)]})
    names = held.keys() - found.keys()
    pairs = {(name, end) for name in names for end in _ends(name) if end in left}
    pairs |= {(end, key) for key in left for end in _ends(key) if end in names}
    return found | {name: Source({"": [left[key]]}) for name, key in _one_to_one(pairs)}


def by_value(entries: list[Entry], held: Mapping[str, Held]) -> dict[str, Source]:
    """Pairs in which each tensor has the other's shape and, but for rounding, its values."""
    alike = defaultdict(list)
    for entry in entries:
        if (
            entry.dtype in DTYPES
            and DTYPES[entry.dtype].is_floating_point
            and entry.end > entry.start
        ):
            alike[entry.shape].append(entry)
    heads, pairs = {}, set()
    for name, one in held.items():
        if not (candidates := alike.get(shape := tuple(one.tensor.shape))):
            continue
        if shape not in heads:
            heads[shape] = torch.stack([_part(entry, 0, HEAD).float() for entry in candidates])
        values = one.read()
        near = torch.isclose(values.flatten()[:HEAD].cpu().float(), heads[shape], 2**-7, 2**-24)
        for index in near.all(dim=1).nonzero().flatten().tolist()[:8]:
            source = Source({"": [candidates[index]]})
            loss = measure(name, lambda: source.pieces(name, values))  # noqa: B023
            if loss is None or loss.kind != "different":
                pairs.add((name, candidates[index]))
    return {name: Source({"": [entry]}) for name, entry in _one_to_one(pairs)}


def alike_at_the_start(sources: Mapping[str, Source], held: Mapping[str, Held]) -> int:
    """Return how many tensors start as their source does, but for rounding. It reads little."""
    count = 0
    for name, source in sources.items():
        entry, one = source.all[0], held[name]
        ordinary = type(one.tensor) in (Tensor, torch.nn.Parameter) and one.has_values
        direct = source.converter is None and entry.shape == one.tensor.shape
        if ordinary and direct and entry.dtype in PLAIN_DTYPES and entry.end > entry.start:
            values = one.read().flatten()[:HEAD].cpu().float()
            count += torch.allclose(values, _part(entry, 0, HEAD).float(), 2**-7, 2**-24)
    return count


def _as_loaded(
    entries: Mapping[str, Entry], held: Mapping[str, Held], model: Any
) -> dict[str, Source]:
    """Follow the renamings and conversions that `from_pretrained` applies."""
    found: dict[str, Source] = {}
    for key, (name, converter, pattern) in targets_of(entries, model, held).items():
        if name in held and converter is None:
            found.setdefault(name, Source({"": [entries[key]]}))
        elif name in held:
            source = found.setdefault(name, Source({}, converter, name, model))
            if source.converter is not None:
                source.entries.setdefault(pattern, []).append(entries[key])
    for source in list(found.values()):
        if source.converter is not None and len(source.converter.target_patterns) > 1:
            found |= {name: source for name in _made_by(source) if name in held}
    return found


def _made_by(source: Source) -> list[str]:
    """The names of the tensors that a converter splits its entries into."""
    try:
        return list(source.convert(slice(None), lambda e: torch.empty(e.shape, device="meta")))
    except Exception:  # its other tensors are then reported as not found
        return []


def _part(entry: Entry, start: int, count: int) -> Values:
    dtype = DTYPES[entry.dtype]
    return torch.from_numpy(entry.raw(start * dtype.itemsize, count * dtype.itemsize)).view(dtype)


def _same_shape(shape: tuple[int, ...], held: Tensor) -> None:
    if [n for n in shape if n != 1] != [n for n in held.shape if n != 1]:
        raise ValueError(f"it is {list(held.shape)}, and {list(shape)} in the checkpoint")


def _ends(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts))]


def _one_to_one(pairs: set[tuple[str, Any]]) -> list[tuple[str, Any]]:
    counts: dict[tuple[int, Any], int] = defaultdict(int)
    for pair in pairs:
        for side in enumerate(pair):
            counts[side] += 1
    return [pair for pair in pairs if all(counts[side] == 1 for side in enumerate(pair))]
