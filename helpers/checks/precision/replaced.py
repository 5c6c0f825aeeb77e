"""Find the checkpoint's tensors that the model now holds in some other form."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from helpers.checkpoints.loader_rules import targets_of
from helpers.checkpoints.shards import PLAIN_DTYPES, Entry
from helpers.checks.precision.held import ADAPTED, Held
from helpers.numerics.wrappers import plain_names

WEIGHTLESS = (nn.Identity, nn.ModuleList, nn.Sequential)  # what is left where a layer was removed


class Replaced(NamedTuple):
    """A stored tensor that is not in the model, and the quantised codes in its place, if any."""

    entry: Entry
    codes: Tensor | None


def replaced(
    unused: Mapping[str, Entry],
    strangers: Mapping[str, Held],
    paired: Collection[str],
    model: nn.Module,
    inner: Any,
) -> dict[str, Replaced]:
    """Return the unused tensors whose module is still there, or has given way to a new one.

    Args:
        unused: The checkpoint's tensors that were not found in the model.
        strangers: The model's tensors that were not found in the checkpoint.
        paired: The names of those that were.
        inner: The transformers model in `model`, or None.
    """
    root = model if inner is None else inner
    plain = plain_names(root)
    modules = {
        ".".join(part for part in plain[path].split(".") if part not in ADAPTED): module
        for path, module in root.named_modules(remove_duplicate=False)
    }
    layers = {name.removesuffix(".weight") for name in paired if name.endswith(".weight")}
    # What hangs from a layer that still has its weight, as an adapter does, replaces nothing.
    new = {n: one.tensor for n, one in strangers.items() if layers.isdisjoint(_ancestors(n))}
    floats = {key: entry for key, entry in unused.items() if entry.dtype in PLAIN_DTYPES}
    found = {}
    for key, name in _as_named_in(inner, floats, modules, paired).items():
        place = next(path for path in _ancestors(name) if path in modules)
        if name in paired or (inner is not None and not place):  # a spare copy, or another head
            continue
        nearby = [tensor for other, tensor in new.items() if place in _ancestors(other)]
        own = name == f"{place}.weight".lstrip(".") or not any(modules[place].children())
        emptied = own and name.endswith("weight") and not isinstance(modules[place], WEIGHTLESS)
        if nearby or emptied:
            codes = filter(is_codes, nearby if len(floats[key].shape) > 1 else ())
            found[name] = Replaced(floats[key], next(codes, None))
    return found


def is_codes(tensor: Tensor) -> bool:
    """Return whether it looks like a quantised weight: 8-bit values, or a packed matrix."""
    if tensor.dtype.itemsize == 1:
        return tensor.dtype != torch.bool and tensor.numel() > 1
    return tensor.dtype in (torch.int16, torch.int32) and tensor.ndim > 1


def _as_named_in(
    inner: Any, keys: Collection[str], modules: Collection[str], paired: Collection[str]
) -> dict[str, str]:
    """Return each key as the loader renames it, with the prefix that fits the model best."""
    if inner is None or not keys:
        return {key: key for key in keys}

    def steps_outside(name: str) -> int:
        return next(n for n, path in enumerate(_ancestors(name)) if path in modules)

    prefix, names = inner.base_model_prefix, {}
    for key, (name, _, _) in targets_of(keys, inner, paired).items():
        spellings = name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")
        fitting = [one for one in spellings if _top(one, prefix) in modules]
        names[key] = min(fitting, key=steps_outside, default=name)
    return names


def _top(name: str, prefix: str) -> str:
    """Return the outermost module of a name, not counting the base model itself."""
    return ".".join(name.split(".")[: 1 + name.startswith(f"{prefix}.")])


def _ancestors(name: str) -> list[str]:
    """Return the paths of the modules around a tensor, from its own to the root's."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in reversed(range(len(parts)))]
