"""The model that a checkpoint's config describes, built with no weights."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from helpers.runtime.text import in_short

LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
MOST_LAYERS = 10_000
# Settings that choose a kernel, which may be code on the hub, or that change no tensor's shape.
LEFT_OUT = ("attn_implementation", "experts_implementation", "quantization_config")


class NotBuiltError(Exception):
    """The message says why the config gives no model."""


def build(settings: Mapping[str, Any]) -> Any:
    """Return the model on the meta device. Only transformers' own classes are used."""
    kind = settings.get("model_type")
    if not isinstance(kind, str):
        raise NotBuiltError("no config.json names the model's type")
    for section in sections(settings):
        if isinstance(section.get("backbone"), str) or "timm" in str(section.get("model_type")):
            raise NotBuiltError("building its backbone would need timm or the hub")
        if (layer_count(section) or 0) > MOST_LAYERS:
            raise NotBuiltError(f"config.json has more than {MOST_LAYERS:,} layers")

    import transformers
    from transformers.initialization import meta_device_safe_creation_ops

    from helpers.checks.models.untouched import quiet

    if kind not in transformers.CONFIG_MAPPING:
        raise NotBuiltError(f"transformers {transformers.__version__} has no model type {kind!r}")
    try:
        with quiet(), torch.random.fork_rng([]):
            config_class: Any = transformers.CONFIG_MAPPING[kind]
            config = config_class.from_dict(config_class._decode_special_floats(_cleaned(settings)))
            model_class = _class_of(config, settings)
            with torch.device("meta"), meta_device_safe_creation_ops():
                return model_class._from_config(config, attn_implementation="eager")
    except NotBuiltError:
        raise
    except Exception as error:  # a model's constructor can raise anything
        raise NotBuiltError(f"transformers could not build it: {in_short(error)}") from error


def sections(settings: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield the config, and then each one nested in it."""
    yield settings
    for value in settings.values():
        if isinstance(value, dict):
            yield from sections(value)


def layer_count(section: Mapping[str, Any]) -> int | None:
    return next((section[key] for key in LAYER_COUNTS if type(section.get(key)) is int), None)


def _class_of(config: Any, settings: Mapping[str, Any]) -> Any:
    import transformers

    if not config.architectures:
        width = config.attribute_map.get("hidden_size", "hidden_size")
        if not any(width in section for section in sections(settings)):
            raise NotBuiltError("config.json gives neither the model's class nor its width")
        bases = transformers.MODEL_MAPPING[type(config)]
        return bases[0] if isinstance(bases, tuple) else bases
    name = config.architectures[0]
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise NotBuiltError(f"transformers {transformers.__version__} has no class {name}")
    return found


def _cleaned(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _cleaned(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in settings.items()
        if not any(word in key for word in LEFT_OUT)
    }
