"""How `from_pretrained` renames, stacks and splits a checkpoint's tensors for one model."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Target(NamedTuple):
    """The model's name for a stored tensor, and the converter that takes it there, if any."""

    name: str
    converter: Any = None
    pattern: str = ""  # the converter's source pattern that matched


def targets_of(keys: Iterable[str], model: Any, names: Collection[str]) -> dict[str, Target]:
    """Return each key's target in the order of loading. `names` are the model's tensors."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    rules = copy.deepcopy(rules)  # a rule notes that it was used, and saving depends on that
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix, known = model.base_model_prefix, dict.fromkeys(names, True)
    targets = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        targets[key] = Target(name, converter_of[pattern], pattern) if pattern else Target(name)
    return targets


def stacks_experts(converter: Any) -> bool:
    """Return whether it only stacks experts and joins their matrices, so one can go at a time."""
    steps = [(type(op).__name__, getattr(op, "dim", 0)) for op in converter.operations]
    return steps[0] == ("MergeModulelist", 0) and all(
        kind == "Concatenate" and dim > 0 for kind, dim in steps[1:]
    )


def convert(
    converter: Any,
    first: str,
    model: Any,
    keys: Mapping[str, Sequence[str]],
    read: Callable[[str], Tensor],
) -> dict[str, Tensor]:
    """Return the tensors that a converter makes of `keys`, which are listed by source pattern.

    `first` is the name of the first tensor that it makes.
    """
    converter = copy.deepcopy(converter)
    for pattern, group in keys.items():
        for key in group:
            converter.add_tensor(first, key, pattern, read(key))
    made = converter.convert(first, model=model, config=model.config)
    return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}
