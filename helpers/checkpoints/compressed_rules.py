"""What a compressed-tensors config, as llm-compressor writes it, says about each module."""

import re
from collections.abc import Callable
from typing import Any

from helpers.checkpoints.patterns import WholeNames
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.rule import PLAIN, Rule, Rules, block_size
from helpers.checkpoints.shards import PLAIN_DTYPES

FLOATS = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}  # by bits and group size
CLASS = re.compile(r"[A-Z]\w+")


def compressed_rules(
    section: dict[str, Any], checkpoint: Checkpoint, other_names: Callable[[str], list[str]]
) -> Rules:
    """`other_names` gives what else the config may call a module."""
    unpacked, ignored = _saved_unpacked(section, checkpoint), WholeNames(section.get("ignore"))
    schemes = {
        target: _scheme(group, unpacked)
        for group in section["config_groups"].values()
        for target in WholeNames(group.get("targets")).exact - ignored.exact
    }
    targets = WholeNames(schemes)
    # A file does not record a module's class, so a module may be of any class that is a target.
    classes = [scheme for target, scheme in schemes.items() if CLASS.fullmatch(target)]
    usual = Rule(unpacked=unpacked) if classes else PLAIN
    if "Linear" in schemes:
        formats = {*schemes["Linear"].formats}.union(*(c.formats for c in classes if c != PLAIN))
        usual = schemes["Linear"]._replace(formats=tuple(sorted(formats)), blanket=True)

    def rule(name: str) -> Rule:
        if name in ignored:
            return PLAIN
        others = other_names(name)
        target = next(filter(None, map(targets.best, [name, *others])), None)
        found = schemes[target] if target else usual
        return found.or_plain() if any(other in ignored for other in others) else found

    return rule


def _saved_unpacked(section: dict[str, Any], checkpoint: Checkpoint) -> bool:
    """The status cannot tell: packed and unpacked checkpoints have both been saved as "frozen"."""
    if section.get("format") == "dense":
        return True
    if section.get("quantization_status") in ("compressed", None):
        return False
    entries = checkpoint.entries
    weights = (e for name, e in entries.items() if name.endswith((".weight", ".weight_packed")))
    scaled = any(name.endswith(".weight_scale") for name in entries)
    return scaled and all(weight.dtype in PLAIN_DTYPES for weight in weights)


def _scheme(group: dict[str, Any], unpacked: bool) -> Rule:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights:
        return PLAIN
    format, strategy = "unknown", weights.get("strategy") or "tensor"
    if weights.get("type") == "float":
        format = FLOATS.get((weights.get("num_bits"), weights.get("group_size")), format)
        if weights.get("num_bits") == 8 and strategy in ("tensor", "channel", "block"):
            format = f"fp8-{strategy}"
    calibrated = bool(inputs) and group["input_activations"].get("dynamic") is not True
    block = block_size(weights.get("block_structure"))
    return Rule((format,), block, calibrated, unpacked=unpacked or group.get("format") == "dense")
