"""Which module a tensor belongs to, and the part that it plays there, judged from names alone."""

import re
from collections import defaultdict
from collections.abc import Iterable

# Names under which a weight is never a matrix of plain numbers, whatever its dtype.
OPAQUE = ("qweight", "trellis", "W_q", "codes", "q_weight", "compressed", "weight._data")

# The part that a tensor plays in its module, by the end of its name. "packing" is bookkeeping that
# only a format which is not decoded here has.
ROLES = {
    **dict.fromkeys(["weight", "weight_packed", "_weight_qdata", "qdata", "blocks"], "weight"),
    **dict.fromkeys(OPAQUE, "weight"),
    **dict.fromkeys(["weight_scale", "weight_scale_inv", "_weight_scale"], "scale"),
    **dict.fromkeys(["scale", "scales", "scale_inv", "weight_scales"], "scale"),
    **dict.fromkeys(["weight.absmax", "SCB", "weight._scale"], "scale"),
    **dict.fromkeys(["weight_scale_2", "weight_global_scale"], "global"),
    **dict.fromkeys(["_weight_per_tensor_scale", "per_tensor_scale"], "global"),
    **dict.fromkeys(["input_scale", "input_global_scale", "activation_scale"], "input"),
    "k_scale": "k_scale",
    "v_scale": "v_scale",
    **dict.fromkeys(["weight_zero_point", "_weight_zero_point"], "zero_point"),
    **dict.fromkeys(["qzeros", "g_idx", "weight_g_idx", "weight_format"], "packing"),
    "svdquant_lora_a": "packing",
}
_ENDINGS = "|".join(re.escape(ending) for ending in ROLES if not ending.startswith("_"))
# A bare parameter's companions are named after it, as `down_proj_scale_inv` is after `down_proj`.
COMPANION = re.compile(rf"(.+?)_({_ENDINGS})")
EXPERTS = re.compile(r"(^|[._])(experts|moe)[._]")
# Stacked experts are bare parameters, such as `experts.down_proj` or `experts.w13_weight`.
STACKED = re.compile(
    rf"(.*(?:experts|moe)(?:\.mlp)?\.[A-Za-z]\w*?|.*\.(?:\w+?_proj|w13|mlp\d))(?:_({_ENDINGS}))?"
)
NO_WEIGHT = re.compile(r"bias|(shape|input_zero_point|amax)$")
IMPLIES_A_WEIGHT = re.compile(r"weight_scale|scale_inv$|_scales$|\.absmax$|\.SCB$")


def role_of(tensor: str) -> tuple[str, str] | None:
    """The module that a tensor belongs to and its role there. None for a bias, say."""
    module, _, last = tensor.rpartition(".")
    if ".weight." in tensor and not tensor.endswith(".weight"):  # state that hangs from a weight
        module, _, state = tensor.rpartition(".weight.")
        return module, ROLES.get(f"weight.{state}", "packing")
    if last in ROLES:
        return module, ROLES[last]
    if last.startswith("_") and (match := COMPANION.fullmatch(last[1:])):  # torchao's spelling
        return None if match[1].startswith("weight") else (f"{module}.{match[1]}", ROLES[match[2]])
    if not NO_WEIGHT.search(last) and (match := STACKED.fullmatch(tensor)):
        return match[1], ROLES[match[2] or "weight"]
    return None


def group_by_module(tensors: Iterable[str]) -> dict[str, dict[str, str]]:
    """{module: {role: tensor}}, for the modules that have a weight or a scale that implies one.

    A bare parameter is a module of its own name. A second tensor in one role gets that role with
    a "+" after it.
    """
    names = dict.fromkeys(tensors)
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for tensor in names:
        if found := role_of(tensor):
            module, role = found
            module = f"{module}_weight" if f"{module}_weight" in names else module
        elif (match := COMPANION.fullmatch(tensor)) and match[2] != "weight":
            module = next((n for n in (f"{match[1]}_weight", match[1]) if n in names), "")
            if not module or role_of(module):
                continue
            modules[module]["weight"], role = module, ROLES[match[2]]
        else:
            continue
        while role in modules[module]:
            role += "+"
        modules[module][role] = tensor
    return {
        name: parts
        for name, parts in modules.items()
        if parts.keys() & {"weight", "global"}
        or IMPLIES_A_WEIGHT.search(parts.get("scale", ""))
        or parts.keys() >= {"scale", "packing"}
    }
