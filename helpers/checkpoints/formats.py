"""What each module really is, judged from the names, dtypes and shapes of its tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from helpers.checkpoints.declared import Rule
from helpers.checkpoints.shards import Entry

PLAIN = {"BF16": "bf16", "F16": "fp16", "F32": "fp32", "F64": "fp64"}
EXPONENTS = ("U8", "F8_E8M0")  # a scale stored as a power of two
DEFAULT_BLOCK = (128, 128)

# The part that a tensor plays in its module, by the end of its name.
ROLES = {
    **dict.fromkeys(["weight", "weight_packed", "_weight_qdata", "blocks"], "weight"),
    **dict.fromkeys(["qweight", "trellis", "W_q"], "weight"),
    **dict.fromkeys(["weight_scale", "weight_scale_inv", "_weight_scale"], "scale"),
    **dict.fromkeys(["scale", "scales", "scale_inv"], "scale"),
    **dict.fromkeys(
        ["weight_scale_2", "weight_global_scale", "_weight_per_tensor_scale"], "global"
    ),
    **dict.fromkeys(["input_scale", "input_global_scale", "activation_scale"], "input"),
    "k_scale": "k_scale",
    "v_scale": "v_scale",
    "weight_zero_point": "zero_point",
}
# Stacked experts are bare parameters, such as `experts.down_proj` and its `down_proj_scale_inv`.
STACKED = re.compile(rf"(.*experts\.\w+_proj)(?:_({'|'.join(ROLES)}))?")


class Problem(NamedTuple):
    code: str
    message: str


class Stored(NamedTuple):
    """A module's format, its tensors by role, the rows and columns of a scale, and its faults."""

    format: str
    parts: Mapping[str, Entry]
    block: tuple[int, int] | None = None
    problems: tuple[Problem, ...] = ()


def role_of(tensor: str) -> tuple[str, str] | None:
    """The module that a tensor belongs to and its role there. None for a bias, say."""
    module, _, last = tensor.rpartition(".")
    if last in ROLES:
        return module, ROLES[last]
    match = STACKED.fullmatch(tensor)
    return match and (match[1], ROLES[match[2] or "weight"])


def group_by_module(tensors: Iterable[str]) -> dict[str, dict[str, str]]:
    """{module: {role: tensor}}, for the modules that have a weight or a scale that implies one."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for tensor in tensors:
        if found := role_of(tensor):
            modules[found[0]][found[1]] = tensor
    return {
        name: parts
        for name, parts in modules.items()
        if "weight" in parts or "global" in parts or "weight_scale" in parts.get("scale", "")
    }


def identify(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    """The tensors decide. The rule gives the block size, and names what is too broken to tell."""
    weight = parts.get("weight")
    if weight is None:
        problem = Problem("missing-tensor", "it has scales but no weight")
        return Stored("unknown", parts, problems=(problem,))
    foreign = "unknown" in rule.formats
    if weight.dtype in PLAIN:
        spare = [e.name for e in parts.values() if re.search(r"weight_\w*scale\w*$", e.name)]
        if spare and not foreign:
            problem = Problem(
                "unused-scale", f"the weight is {weight.dtype}, but {spare[0]} exists"
            )
            return Stored(PLAIN[weight.dtype], parts, problems=(problem,))
        return Stored(PLAIN[weight.dtype], parts)
    stored = Stored("unknown", parts)
    if len(weight.shape) >= 2 and weight.dtype.startswith(("F8_E4M3", "F8_E5M2")):
        stored = _fp8(parts, rule)
    elif len(weight.shape) >= 2 and weight.dtype in ("U8", "I8"):
        stored = _fp4(parts, rule)
    return Stored("unknown", parts) if foreign and stored.problems else stored


def packed_shape(weight: Entry) -> tuple[int, ...]:
    """[..., rows, bytes]. gpt-oss gives each block of bytes an axis of its own."""
    if weight.name.endswith("blocks") and len(weight.shape) > 2:
        return (*weight.shape[:-2], math.prod(weight.shape[-2:]))
    return weight.shape


def _fp4(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    weight, scale, overall = parts["weight"], parts.get("scale"), parts.get("global")
    said = next((format for format in rule.formats if format in ("nvfp4", "mxfp4")), None)
    format: str | None
    if scale and scale.dtype == "F8_E4M3":
        format = "nvfp4"
    elif scale and scale.dtype not in EXPONENTS:
        format = said if weight.dtype == "U8" else None  # integer formats have float scales
    else:
        format = "nvfp4" if overall else "mxfp4" if scale else said
    if format is None:
        return Stored("unknown", parts)
    *stack, rows, size = packed_shape(weight)
    width = 16 if format == "nvfp4" else 32
    dtypes = ("F8_E4M3", "U8") if format == "nvfp4" else EXPONENTS
    problems = _check(scale, "block scales", dtypes, [(*stack, rows, -(-2 * size // width))])
    if 2 * size % width:
        problems += [
            Problem("misshapen-scale", f"{2 * size} columns are no whole blocks of {width}")
        ]
    if format == "nvfp4" and (overall or not weight.name.endswith("qdata")):  # torchao may omit it
        problems += _check(overall, "global scale", tuple(PLAIN), _scalars(stack))
    return Stored(format, parts, (1, width), tuple(problems))


def _fp8(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    (*stack, rows, columns), scale = parts["weight"].shape, parts.get("scale")
    block = rule.block or DEFAULT_BLOCK
    down, across = -(-rows // block[0]), -(-columns // block[1])  # the last block may be partial
    layouts = {
        "fp8-tensor": ((rows, columns), _scalars(stack)),
        "fp8-channel": ((1, columns), [(*stack, rows), (*stack, rows, 1)]),
        "fp8-block": (block, [(*stack, down, across), (*stack, down, 1, across, 1)]),
    }
    if down == across == 1:
        layouts["fp8-block"][1].extend(_scalars(stack))
    said = [format for format in rule.formats if format in layouts]
    if scale and (scale.name.endswith("_inv") or len(scale.shape) == len(stack) + 4):
        said.append("fp8-block")
    fits = [format for format in (*said, *layouts) if scale and scale.shape in layouts[format][1]]
    format = next(iter(fits + said), "fp8")
    block, shapes = layouts.get(format, (block, [shapes[0] for _, shapes in layouts.values()]))
    problems = _check(scale, "scale", (*PLAIN, *EXPONENTS), shapes)
    return Stored(format, parts, block, tuple(problems))


def _scalars(stack: list[int]) -> list[tuple[int, ...]]:
    return [(), (1,), (1, 1), *((*stack, *(1,) * n) for n in range(3))]


def _check(
    entry: Entry | None, what: str, dtypes: tuple[str, ...], shapes: list[tuple[int, ...]]
) -> list[Problem]:
    if entry is None:
        return [Problem("missing-scale", f"the weight is quantised but has no {what}")]
    if entry.dtype not in dtypes:
        return [Problem("misshapen-scale", f"{entry.name} is {entry.dtype}, not {dtypes[0]}")]
    if entry.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes[:3])
        return [Problem("misshapen-scale", f"{entry.name} is {list(entry.shape)}, not {wanted}")]
    return []
