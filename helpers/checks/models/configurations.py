"""Find the configuration that a name stands for."""

import difflib
import os
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from helpers.checks.models.untouched import quiet
from helpers.errors import InputError, in_short

ARCHITECTURES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

# Where a class's defaults are no working model, or leave out the layers that it is known for.
DEFAULTS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
}


def config_of(source: str | os.PathLike[str] | PreTrainedConfig) -> PreTrainedConfig:
    """A file or folder comes first, then an architecture's name, then a hub id."""
    if isinstance(source, PreTrainedConfig):
        return source
    name = os.fspath(source)
    try:
        with quiet():
            if is_architecture(name):
                return AutoConfig.for_model(name, **DEFAULTS.get(name, {}))
            return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        close = difflib.get_close_matches(name, ARCHITECTURES) if "/" not in name else []
        hint = f" Architectures with a like name: {', '.join(close)}" * bool(close)
        raise InputError(f"{name}: no configuration was read: {in_short(error)}{hint}") from error


def is_architecture(name: str) -> bool:
    return name in ARCHITECTURES and not Path(name, "config.json").exists()
