"""What each module really is, judged from the names, dtypes and shapes of its tensors."""

import re
from collections.abc import Mapping

from helpers.checkpoints.layouts import (
    Problem,
    Stored,
    as_fp4,
    as_fp8,
)
from helpers.checkpoints.roles import OPAQUE
from helpers.checkpoints.rule import Rule
from helpers.checkpoints.shards import PLAIN_DTYPES, Entry

PLAIN = PLAIN_DTYPES
OPAQUE_NAME = re.compile(rf"(^|[._])({'|'.join(map(re.escape, OPAQUE))})$")
PACKED_NAME = re.compile(r"(weight_packed|qdata|blocks)$")
WEIGHT_SCALE = re.compile(r"weight_\w*scale\w*$|scale_inv$|per_tensor_scale$|_proj_scales?$")
# Tensors of formats that are not decoded here, but are known to need a scale.
NEEDS_A_SCALE = re.compile(r"(qweight|weight_packed|weight_format|quant_map|bitsandbytes__\w+)$")


def identify(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    """The tensors decide. The rule gives the block size, and names what is too broken to tell."""
    weight, foreign = parts.get("weight"), "unknown" in rule.formats
    if weight is None:
        problem = Problem("missing-tensor", "it has scales but no weight")
        return Stored("unknown", parts, problems=(problem,))
    for role in ("weight", "scale", "global"):
        if (twin := parts.get(f"{role}+")) and not rule.method:
            problem = Problem("duplicate-tensor", f"it has both {parts[role].name} and {twin.name}")
            return Stored("unknown", parts, problems=(problem,))
    if _is_opaque(parts, rule):
        return _undecoded(parts, rule)
    if weight.dtype in PLAIN:
        return _plain(parts, rule)
    stored = Stored("unknown", parts)
    if len(weight.shape) >= 2 and weight.dtype.startswith(("F8_E4M3", "F8_E5M2")):
        stored = as_fp8(parts, rule)
    elif len(weight.shape) >= 2 and weight.dtype in ("U8", "I8"):
        stored = as_fp4(parts, rule)
    if stored.format == "unknown" or (foreign and stored.problems):
        return _undecoded(parts, rule)
    return stored


def holds_codes(stored: Stored, rule: Rule) -> bool:
    """Return whether the weight's dtype is a wide float that only carries packed bits."""
    weight = stored.parts.get("weight")
    return weight is not None and weight.dtype in PLAIN and _is_opaque(stored.parts, rule)


def _is_opaque(parts: Mapping[str, Entry], rule: Rule) -> bool:
    """Whether the weight is packed in a way that its dtype may hide, as NF4 is inside bfloat16."""
    weight, scale = parts["weight"], parts.get("scale")
    if parts.keys() & {"packing", "weight+", "scale+"} or OPAQUE_NAME.search(weight.name):
        return True
    if scale and scale.name.endswith((".absmax", ".SCB")):
        return True
    if rule.method == "bitsandbytes" and weight.shape[1:] == (1,):
        return True
    return weight.dtype in PLAIN and bool(PACKED_NAME.search(weight.name))


def _undecoded(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    if "scale" not in parts:
        eight_bit = parts["weight"].dtype.startswith(("I8", "F8")) and rule.formats == ("unknown",)
        if eight_bit or any(NEEDS_A_SCALE.search(entry.name) for entry in parts.values()):
            problem = Problem("missing-scale", "the weight is quantised but has no scale")
            return Stored("unknown", parts, problems=(problem,))
    return Stored("unknown", parts)


def _plain(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    dtype = parts["weight"].dtype
    spare = [e.name for e in parts.values() if WEIGHT_SCALE.search(e.name) or e.dtype == "F8_E8M0"]
    if spare and not rule.unpacked and not (rule.method and "unknown" in rule.formats):
        problem = Problem("unused-scale", f"the weight is {dtype}, but {spare[0]} exists")
        return Stored(PLAIN[dtype], parts, problems=(problem,))
    return Stored(PLAIN[dtype], parts)
