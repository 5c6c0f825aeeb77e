"""What `from_pretrained` does before it reads a value: build the model, and place each tensor."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from helpers.numerics.report import Skip
from helpers.runtime.text import in_short

LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
MOST_LAYERS = 10_000
# Settings that choose a kernel, which may be code on the hub, or that change no tensor's shape.
LEFT_OUT = ("attn_implementation", "experts_implementation", "quantization_config")


class Target(NamedTuple):
    """The model's name for a stored tensor, and the converter that takes it there, if any."""

    name: str
    converter: Any = None
    pattern: str = ""  # the converter's source pattern that matched


def build(settings: Mapping[str, Any]) -> Any:
    """Return a config's model on the meta device, built from transformers' own classes.

    Raises:
        Skip: If the config gives no model.
    """
    kind = settings.get("model_type")
    if not isinstance(kind, str):
        raise Skip("no config.json names the model's type")
    for section in sections(settings):
        if isinstance(section.get("backbone"), str) or "timm" in str(section.get("model_type")):
            raise Skip("building its backbone would need timm or the hub")
        if (layer_count(section) or 0) > MOST_LAYERS:
            raise Skip(f"config.json has more than {MOST_LAYERS:,} layers")

    import transformers
    from transformers.initialization import meta_device_safe_creation_ops

    if kind not in transformers.CONFIG_MAPPING:
        raise Skip(f"transformers {transformers.__version__} has no model type {kind!r}")
    try:
        with quiet(), torch.random.fork_rng([]):
            config_class: Any = transformers.CONFIG_MAPPING[kind]
            config = config_class.from_dict(config_class._decode_special_floats(_cleaned(settings)))
            model_class = _class_of(config, settings)
            with torch.device("meta"), meta_device_safe_creation_ops():
                return model_class._from_config(config, attn_implementation="eager")
    except Skip:
        raise
    except Exception as error:  # a model's constructor can raise anything
        raise Skip(f"transformers could not build it: {in_short(error)}") from error


def sections(settings: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield the config, and then each one nested in it."""
    yield settings
    for value in settings.values():
        if isinstance(value, dict):
            yield from sections(value)


def layer_count(section: Mapping[str, Any]) -> int | None:
    """Return the number of layers that a config states, if it does."""
    return next((section[key] for key in LAYER_COUNTS if type(section.get(key)) is int), None)


def _class_of(config: Any, settings: Mapping[str, Any]) -> Any:
    import transformers

    if not config.architectures:
        width = config.attribute_map.get("hidden_size", "hidden_size")
        if not any(width in section for section in sections(settings)):
            raise Skip("config.json gives neither the model's class nor its width")
        bases = transformers.MODEL_MAPPING[type(config)]
        return bases[0] if isinstance(bases, tuple) else bases
    name = config.architectures[0]
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise Skip(f"transformers {transformers.__version__} has no class {name}")
    return found


def _cleaned(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _cleaned(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in settings.items()
        if not any(word in key for word in LEFT_OUT)
    }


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
    operations = [(type(op).__name__, getattr(op, "dim", 0)) for op in converter.operations]
    return operations[0] == ("MergeModulelist", 0) and all(
        kind == "Concatenate" and dim > 0 for kind, dim in operations[1:]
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
    outputs = converter.convert(first, model=model, config=model.config)
    return {name: one[0] if isinstance(one, list) else one for name, one in outputs.items()}


def prefixed_names(name: str, prefix: str) -> tuple[str, ...]:
    """Return a name as it is, and with the base model's prefix added or removed."""
    return name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")


@contextmanager
def quiet() -> Iterator[None]:
    """Silence warnings, and transformers' log."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)
