"""Find each tensor of a model in its checkpoint, whatever the loader did to names and shapes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float32, Shaped
from torch import Tensor, nn

from helpers.checkpoints.loader import convert, prefixed_names, stacks_experts, targets_of
from helpers.checkpoints.shards import DTYPES, PLAIN_DTYPES, Entry
from helpers.checks.precision.losses import PIECE, Values, can_hold, in_pieces, measure
from helpers.checks.precision.model_tensors import Held, Unwrapped
from helpers.numerics.report import noting_failure
from helpers.numerics.tolerance import Tolerance
from helpers.runtime.text import counted, some_of

HEAD = 64  # values that propose a pair, where the names do not
MOST_PROPOSALS = 8  # stored tensors that are then read whole, for one of the model's
SMALLEST_FLOAT16 = 2.0**-24
WEIGHTLESS = (nn.Identity, nn.ModuleList, nn.Sequential)  # what is left where a layer was removed


@dataclass
class Source:
    """The stored tensors that one tensor of the model was loaded from.

    Attributes:
        entries: The stored tensors, by the pattern of the converter that took them.
        converter: The loader's rule that stacks, fuses or splits them, or None for a plain copy.
        first: The name of the first tensor that the converter gives.
        model: The transformers model that the converter is for.
    """

    entries: dict[str, list[Entry]] = field(default_factory=dict)
    converter: Any = None
    first: str = ""
    model: Any = None

    @classmethod
    def copy_of(cls, entry: Entry) -> "Source":
        """Return the source of a tensor that is loaded as it is stored."""
        return cls({"": [entry]})

    @property
    def all(self) -> list[Entry]:
        """Every stored tensor."""
        return [entry for entries in self.entries.values() for entry in entries]

    def pieces(self, name: str, held: Shaped[Tensor, "..."]) -> Iterator[tuple[Values, Values]]:
        """Yield the stored values beside those `held` under this name, a piece at a time."""
        if self.converter is None:
            (entry,) = self.all
            _require_shape(entry.shape, held)
            if held.numel():
                for index, piece in enumerate(held.flatten().split(PIECE)):
                    yield entry.read_flat(index * PIECE, PIECE), piece.cpu()
            return
        parts, stored = [slice(None)], {DTYPES[entry.dtype] for entry in self.all}
        if self._stacks(len(held) if held.ndim else 0):
            parts = [slice(index, index + 1) for index in range(len(held))]
        for part in parts:
            expected, actual = self.convert(part)[name], held[part] if held.ndim else held
            _require_shape(expected.shape, actual)
            if not all(can_hold(expected.dtype, dtype) for dtype in stored):
                raise ValueError("the loader's conversion rounds it, so its source is not known")
            yield from in_pieces(expected, actual)

    def convert(self, part: slice, read: Callable[[Entry], Tensor] = Entry.read) -> dict[str, Any]:
        """Return what the converter gives for this part of each pattern's entries."""
        by_name = {entry.name: entry for entry in self.all}
        keys = {p: [entry.name for entry in entries[part]] for p, entries in self.entries.items()}
        return convert(self.converter, self.first, self.model, keys, lambda k: read(by_name[k]))

    def _stacks(self, count: int) -> bool:
        """Return whether it stacks `count` experts, so that one can go at a time."""
        whole = all(len(entries) == count for entries in self.entries.values())
        return whole and stacks_experts(self.converter)


class Replaced(NamedTuple):
    """A stored tensor that is not in the model, and the dtype of any codes in its place."""

    entry: Entry
    codes: torch.dtype | None


def match(entries: Mapping[str, Entry], model: Unwrapped, notes: list[str]) -> dict[str, Source]:
    """Return the source of each persistent tensor that has one: by its name, or else its values."""
    # A loader passes over an old checkpoint's copy of a buffer that is now computed.
    persistent = {name: held for name, held in model.tensors.items() if held.persistent}
    sources = _by_name(entries, persistent, model.pretrained, notes)
    seen = {id(persistent[name].tensor) for name in sources}
    unmatched = {}
    for name, held in persistent.items():
        if id(held.tensor) not in seen and held.has_values and held.is_plain:
            seen.add(id(held.tensor))  # a tied tensor needs only one name
            unmatched[name] = held
    guessed = _by_value(unused_entries(entries, sources).values(), unmatched)
    if guessed:
        pairs = some_of((f"{name} is {guessed[name].all[0].name}" for name in sorted(guessed)), 2)
        notes.append(f"{counted(len(guessed), 'tensor')} paired by shape and values: {pairs}")
    return sources | guessed


def unused_entries(entries: Mapping[str, Entry], sources: Mapping[str, Source]) -> dict[str, Entry]:
    """Return the stored tensors that are in no source."""
    used = {entry.name for source in sources.values() for entry in source.all}
    return {key: entry for key, entry in entries.items() if entry.name not in used}


def count_alike(entries: Mapping[str, Entry], model: Unwrapped) -> int:
    """Return how many tensors start with their stored values, but for rounding. It reads little."""
    count = 0
    for name, source in _by_name(entries, model.tensors, model.pretrained, notes=[]).items():
        entry, held = source.all[0], model.tensors[name]
        ordinary = type(held.tensor) in (Tensor, nn.Parameter) and held.has_values
        direct = source.converter is None and entry.shape == held.tensor.shape
        if ordinary and direct and entry.dtype in PLAIN_DTYPES and entry.end > entry.start:
            count += bool(_starts_with(held.read(), entry.read_flat(0, HEAD).float()))
    return count


def find_replaced(
    unused: Mapping[str, Entry],
    unmatched: Mapping[str, Held],
    matched: Collection[str],
    model: Unwrapped,
) -> dict[str, Replaced]:
    """Return the unused tensors whose module is still there, or has given way to a new one.

    Args:
        unused: The checkpoint's tensors that were not found in the model.
        unmatched: The model's tensors that were not found in the checkpoint.
        matched: The names of the model's other tensors.
    """
    layers = {name.removesuffix(".weight") for name in matched if name.endswith(".weight")}
    # What hangs from a layer that still has its weight, as an adapter does, replaces nothing.
    new = {name: held for name, held in unmatched.items() if layers.isdisjoint(_ancestors(name))}
    floats = {key: entry for key, entry in unused.items() if entry.dtype in PLAIN_DTYPES}
    found = {}
    for key, name in _names_in(model, floats, matched).items():
        path = next(path for path in _ancestors(name) if path in model.modules)
        if name in matched or (model.pretrained is not None and not path):
            continue  # a spare copy, or another head
        module = model.modules[path]
        nearby = [held for other, held in new.items() if path in _ancestors(other)]
        own = name == f"{path}.weight".lstrip(".") or not any(module.children())
        emptied = own and name.endswith("weight") and not isinstance(module, WEIGHTLESS)
        if nearby or emptied:
            codes = next((held.tensor.dtype for held in nearby if held.is_codes), None)
            found[name] = Replaced(floats[key], codes if len(floats[key].shape) > 1 else None)
    return found


def _by_name(
    entries: Mapping[str, Entry], tensors: Mapping[str, Held], pretrained: Any, notes: list[str]
) -> dict[str, Source]:
    """Return the sources that the loader's rules, a name or the end of a name identify."""
    found = {} if pretrained is None else _as_loaded(entries, tensors, pretrained, notes)
    left = unused_entries(entries, found)
    for key in [key for key in left if key in tensors and key not in found]:
        found[key] = Source.copy_of(left.pop(key))
    names = tensors.keys() - found.keys()
    pairs = {(name, end) for name in names for end in _suffixes(name) if end in left}
    pairs |= {(end, key) for key in left for end in _suffixes(key) if end in names}
    return found | {name: Source.copy_of(left[key]) for name, key in _one_to_one(pairs)}


def _as_loaded(
    entries: Mapping[str, Entry], tensors: Mapping[str, Held], pretrained: Any, notes: list[str]
) -> dict[str, Source]:
    """Follow the renamings and conversions that `from_pretrained` applies."""
    found: dict[str, Source] = {}
    for key, (name, converter, pattern) in targets_of(entries, pretrained, tensors).items():
        if name in tensors and converter is None:
            found.setdefault(name, Source.copy_of(entries[key]))
        elif name in tensors:
            source = found.setdefault(name, Source({}, converter, name, pretrained))
            if source.converter is not None:
                source.entries.setdefault(pattern, []).append(entries[key])
    for source in list(found.values()):
        if source.converter is not None and len(source.converter.target_patterns) > 1:
            with noting_failure(notes, "split a stored tensor as the loader does"):
                parts = source.convert(slice(None), lambda e: torch.empty(e.shape, device="meta"))
                found |= {name: source for name in parts if name in tensors}
    return found


def _by_value(entries: Iterable[Entry], tensors: Mapping[str, Held]) -> dict[str, Source]:
    """Return the pairs in which each tensor has the other's shape and, but for rounding, values."""
    by_shape = defaultdict(list)
    for entry in entries:
        is_float = entry.dtype in DTYPES and DTYPES[entry.dtype].is_floating_point
        if is_float and entry.end > entry.start:
            by_shape[entry.shape].append(entry)
    heads, pairs = {}, set()
    for name, held in tensors.items():
        shape = tuple(held.tensor.shape)
        if not (candidates := by_shape.get(shape)):
            continue
        if shape not in heads:
            heads[shape] = torch.stack([entry.read_flat(0, HEAD).float() for entry in candidates])
        values = held.read()
        proposed = _starts_with(values, heads[shape]).nonzero().flatten().tolist()
        for entry in [candidates[index] for index in proposed[:MOST_PROPOSALS]]:
            loss = measure(name, partial(Source.copy_of(entry).pieces, name, values))
            if loss is None or loss.kind != "different":
                pairs.add((name, entry))
    return {name: Source.copy_of(entry) for name, entry in _one_to_one(pairs)}


def _starts_with(
    values: Shaped[Tensor, "..."], heads: Float32[Tensor, "*candidates head"]
) -> Bool[Tensor, "*candidates"]:
    """Return whether `values` starts with each head, but for a cast to either 16-bit float."""
    head, one_ulp = values.flatten()[:HEAD].cpu().float(), Tolerance(torch.bfloat16).limit()
    return torch.isclose(head, heads, rtol=one_ulp, atol=SMALLEST_FLOAT16).all(dim=-1)


def _names_in(model: Unwrapped, keys: Collection[str], matched: Collection[str]) -> dict[str, str]:
    """Return each key as the loader renames it, with the prefix that fits the model best."""
    if model.pretrained is None or not keys:
        return {key: key for key in keys}
    prefix = model.pretrained.base_model_prefix

    def starts_inside(name: str) -> bool:
        depth = 2 if name.startswith(f"{prefix}.") else 1  # the base model itself does not count
        return ".".join(name.split(".")[:depth]) in model.modules

    def levels_outside(name: str) -> int:
        return next(n for n, path in enumerate(_ancestors(name)) if path in model.modules)

    names = {}
    for key, target in targets_of(keys, model.pretrained, matched).items():
        fitting = filter(starts_inside, prefixed_names(target.name, prefix))
        names[key] = min(fitting, key=levels_outside, default=target.name)
    return names


def _require_shape(shape: tuple[int, ...], held: Shaped[Tensor, "..."]) -> None:
    if [n for n in shape if n != 1] != [n for n in held.shape if n != 1]:
        raise ValueError(f"it is {list(held.shape)}, and {list(shape)} in the checkpoint")


def _ancestors(name: str) -> list[str]:
    """Return the paths of the modules around a tensor, from its own to the root's."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in reversed(range(len(parts)))]


def _suffixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts))]


def _one_to_one(pairs: set[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Return the pairs that share neither side with another."""
    lefts, rights = Counter(left for left, _ in pairs), Counter(right for _, right in pairs)
    return [(left, right) for left, right in pairs if lefts[left] == rights[right] == 1]
