"""Tensors and settings, besides its scales, that change what a stored weight means."""

import re
from collections.abc import Mapping
from typing import Any

from helpers.checkpoints.compressed_rules import CLASS
from helpers.checkpoints.layouts import Stored
from helpers.checkpoints.patterns import WholeNames
from helpers.checkpoints.roles import group_by_module
from helpers.checkpoints.shards import PLAIN_DTYPES, Entry

# AWQ and SmoothQuant multiply a layer's inputs by this, and divide its weight's columns.
PRE_QUANT_SCALES = ("pre_quant_scale", "input_quantizer._pre_quant_scale")
# What a module may hold that leaves the meaning of its weight alone.
HARMLESS = re.compile(
    r"(bias\w*|amax|weight_shape|tid2eid|act_per_tensor_scale|input_scale_ub"
    r"|(input|output|\b[qkv]|prob_output)_(global_)?(scale|zero_point|min|max))$"
)
ABOUT_A_WEIGHT = re.compile(r"_?weight[_.]|.*lora_")


def modifiers(module: str, stored: Stored, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Return the module's tensors that decoding does not use, and that may act on its weight.

    `entries` are the tensors whose names start as the module's does. The keys are the names' ends.
    """
    weight = stored.parts["weight"]
    plain = stored.format in PLAIN_DTYPES.values()
    # A plain weight's weight_scale is for quantising it later. A bare `scale` could be anything.
    used = {e.name for e in stored.parts.values() if not (plain and e.name.endswith(".scale"))}
    if weight.name.startswith(f"{module}."):
        own = {n[len(module) + 1 :]: e for n, e in entries.items() if n.startswith(f"{module}.")}
    else:  # a bare parameter's companions are named after it, and so may other parameters be
        stem, others = f"{module.removesuffix('_weight')}_", group_by_module(entries).values()
        used |= {name for parts in others for name in parts.values()}
        own = {n[len(stem) :]: e for n, e in entries.items() if n.startswith(stem)}
        own = {end: entry for end, entry in own.items() if "." not in end}
    return {
        end: entry
        for end, entry in own.items()
        if entry.name not in used
        and not HARMLESS.search(end)
        and (len(weight.shape) > 1 or ABOUT_A_WEIGHT.match(end))
    }


def is_rotated(module: str, config: Mapping[str, Any]) -> bool:
    """Return whether compressed-tensors transforms the module's input or output as it runs."""
    section = config.get("quantization_config") or {}
    groups = (section.get("transform_config") or {}).get("config_groups") or {}
    for step in (step for group in groups.values() for step in group.get("apply") or ()):
        targets = WholeNames(step.get("targets"))
        aimed = module in targets or any(map(CLASS.fullmatch, targets.exact))
        online = step.get("location") in ("input", "output")
        if online and aimed and module not in WholeNames(step.get("ignore")):
            return True
    return False
