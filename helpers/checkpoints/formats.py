"""The format in which each module is really stored, from its tensors' names, dtypes and shapes.

`group_by_module` gives each tensor a role, `identify` checks the layout of a module's scales, and
`unpacked` gives the shape of its weight in the model. No weight is read.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from einops import rearrange
from numpy.typing import NDArray

from helpers.checkpoints.files import parse_object
from helpers.checkpoints.quant_config import Rule
from helpers.checkpoints.shards import PLAIN_DTYPES, Entry
from helpers.runtime.errors import InputError

# Names under which a weight is never a matrix of plain numbers, whatever its dtype.
OPAQUE = ("qweight", "trellis", "W_q", "codes", "q_weight", "compressed", "weight._data")

# The part that a tensor plays in its module, by the end of its name. "packing" is bookkeeping that
# only a format which is not dequantised here has.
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
# Stacked experts are bare parameters, such as `experts.down_proj` or `experts.w13_weight`.
STACKED = re.compile(
    rf"(.*(?:experts|moe)(?:\.mlp)?\.[A-Za-z]\w*?|.*\.(?:\w+?_proj|w13|mlp\d))(?:_({_ENDINGS}))?"
)
NO_WEIGHT = re.compile(r"bias|(shape|input_zero_point|amax)$")
IMPLIES_A_WEIGHT = re.compile(r"weight_scale|scale_inv$|_scales$|\.absmax$|\.SCB$")
OPAQUE_NAME = re.compile(rf"(^|[._])({'|'.join(map(re.escape, OPAQUE))})$")
PACKED_NAME = re.compile(r"(weight_packed|qdata|blocks)$")
WEIGHT_SCALE = re.compile(r"weight_\w*scale\w*$|scale_inv$|per_tensor_scale$|_proj_scales?$")
# Tensors of formats that are not dequantised here, but are known to need a scale.
NEEDS_A_SCALE = re.compile(r"(qweight|weight_packed|weight_format|quant_map|bitsandbytes__\w+)$")
MOST_STATE_BYTES = 10_000  # of the JSON in which bitsandbytes notes a weight's shape
EXPONENTS = ("U8", "F8_E8M0")  # a scale stored as a power of two
DEFAULT_BLOCK = (128, 128)
Shape = tuple[int, ...]


class Problem(NamedTuple):
    """What is wrong with one module. `code` is that of an audit's finding."""

    code: str
    message: str


class Stored(NamedTuple):
    """A module's format, its tensors by role, what one scale covers, and what is wrong with it."""

    format: str
    parts: Mapping[str, Entry]
    block: tuple[int, int] | None = None
    problems: tuple[Problem, ...] = ()
    transposed: bool = False  # FP4 codes and blocks run down the columns, not along the rows
    tiled: Shape | None = None  # if its scales are swizzled, the shape that they stand for


class Unpacked(NamedTuple):
    """A tensor's shape in the model: None if its packing is unknown, or its shard is absent."""

    shape: Shape | None
    quantised: bool = False


def role_of(tensor: str) -> tuple[str, str] | None:
    """Return the module that a tensor belongs to and its role there, or None, as for a bias."""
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
    """Return {module: {role: tensor}} for the modules with a weight, or a scale that implies one.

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


def identify(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    """Return a module's format, and what is wrong with the layout of its tensors.

    The tensors decide. The rule gives the block size, and names what is too broken to tell.
    """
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
    if weight.dtype in PLAIN_DTYPES:
        return _plain(parts, rule)
    stored = Stored("unknown", parts)
    if len(weight.shape) >= 2 and weight.dtype.startswith(("F8_E4M3", "F8_E5M2")):
        stored = _as_fp8(parts, rule)
    elif len(weight.shape) >= 2 and weight.dtype in ("U8", "I8"):
        stored = _as_fp4(parts, rule)
    if stored.format == "unknown" or (foreign and stored.problems):
        return _undecoded(parts, rule)
    return stored


def holds_codes(stored: Stored, rule: Rule) -> bool:
    """Return whether the weight's dtype is a wide float that only carries packed bits."""
    weight = stored.parts.get("weight")
    return weight is not None and weight.dtype in PLAIN_DTYPES and _is_opaque(stored.parts, rule)


def _is_opaque(parts: Mapping[str, Entry], rule: Rule) -> bool:
    """Return whether the weight's dtype may hide its packing, as bfloat16 may hide NF4."""
    weight, scale = parts["weight"], parts.get("scale")
    if parts.keys() & {"packing", "weight+", "scale+"} or OPAQUE_NAME.search(weight.name):
        return True
    if scale and scale.name.endswith((".absmax", ".SCB")):
        return True
    if rule.method == "bitsandbytes" and weight.shape[1:] == (1,):
        return True
    return weight.dtype in PLAIN_DTYPES and bool(PACKED_NAME.search(weight.name))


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
        return Stored(PLAIN_DTYPES[dtype], parts, problems=(problem,))
    return Stored(PLAIN_DTYPES[dtype], parts)


def packed_shape(weight: Entry) -> Shape:
    """Return [..., rows, bytes]. gpt-oss gives each block of bytes an axis of its own."""
    if weight.name.endswith("blocks") and len(weight.shape) > 2:
        return (*weight.shape[:-2], math.prod(weight.shape[-2:]))
    return weight.shape


def _as_fp4(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    weight, scale, global_scale = parts["weight"], parts.get("scale"), parts.get("global")
    kind, settings = _torchao_note(weight)
    declared = next((format for format in rule.formats if format in ("nvfp4", "mxfp4")), None)
    declared = {"NVFP4Tensor": "nvfp4", "MXTensor": "mxfp4"}.get(kind, None if kind else declared)
    format: str | None
    if kind and (not declared or "float4" not in str(settings.get("elem_dtype", "float4"))):
        format = None
    elif scale and scale.dtype == "F8_E4M3":
        format = "nvfp4"
    elif scale and scale.dtype not in EXPONENTS:
        format = declared if weight.dtype == "U8" else None  # integer formats have float scales
    elif global_scale:
        format = "nvfp4"
    else:
        format = "mxfp4" if scale else declared
    width = 16 if format == "nvfp4" else 32
    if format is None or settings.get("block_size", width) != width:
        return Stored("unknown", parts)
    *stack, rows, size = packed_shape(weight)
    # ModelOpt keeps the experts of Llama 4 and gpt-oss as [experts, in / 2, out].
    transposed = bool(stack and scale and scale.shape == (*stack, -(-2 * rows // width), size))
    natural = (*stack, rows, -(-2 * size // width))
    transposed &= not scale or scale.shape != natural
    shapes = [scale.shape] if scale and transposed else _block_scale_shapes(weight, natural)
    swizzled = scale and not transposed and scale.shape != natural and scale.shape in shapes
    tiled = natural if scale and swizzled and scale.dtype in ("F8_E4M3", *EXPONENTS) else None
    dtypes = ("F8_E4M3", "U8") if format == "nvfp4" else EXPONENTS
    problems = _scale_problems(scale, "block scales", dtypes, shapes)
    if (length := 2 * (rows if transposed else size)) % width:
        problems += [Problem("misshapen-scale", f"{length} inputs are no whole blocks of {width}")]
    optional = weight.name.endswith("qdata") and "per_tensor_scale" not in weight.note
    if format == "nvfp4" and (global_scale or not optional):
        shapes = _scalar_shapes(stack) + _half_shapes(weight)
        problems += _scale_problems(global_scale, "global scale", tuple(PLAIN_DTYPES), shapes)
    block = (width, 1) if transposed else (1, width)
    return Stored(format, parts, block, tuple(problems), transposed, tiled)


def _as_fp8(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    weight, scale = parts["weight"], parts.get("scale")
    layouts = _fp8_layouts(weight, rule)
    declared = [format for format in rule.formats if format.startswith(("fp8-", "mxfp8"))]
    if scale and (scale.name.endswith("_inv") or len(scale.shape) == len(weight.shape) + 2):
        declared.append("fp8-block")
    layouts.sort(key=lambda layout: [*declared, layout[0]].index(layout[0]))

    def problems_as(format: str, shapes: list[Shape]) -> list[Problem]:
        dtypes = EXPONENTS if format == "mxfp8" else (*PLAIN_DTYPES, *EXPONENTS)
        return _scale_problems(scale, "scale", dtypes, shapes)

    for format, block, shapes in layouts:
        if not problems_as(format, shapes):
            natural = (*weight.shape[:-1], -(-weight.shape[-1] // 32))
            tiled = format == "mxfp8" and parts["scale"].shape != natural
            return Stored(format, parts, block, tiled=natural if tiled else None)
    format, block, shapes = layouts[0]
    if not declared:
        format, shapes = "fp8", [shapes[0] for _, _, shapes in layouts]
    return Stored(format, parts, block, tuple(problems_as(format, shapes)))


def _fp8_layouts(weight: Entry, rule: Rule) -> list[tuple[str, tuple[int, int], list[Shape]]]:
    """Return each way to scale the weight: its format, what a scale covers, and their shapes."""
    *stack, rows, columns = weight.shape
    block = rule.block or DEFAULT_BLOCK
    match _torchao_note(weight)[1].get("block_size"):
        case [*_, int(height), int(width)] if min(height, width) > 0:
            block = height, width
    down, across = -(-rows // block[0]), -(-columns // block[1])  # the last block may be partial
    tiles = [(*stack, down, across), (*stack, down, 1, across, 1)]
    if 1 in (down, across):  # transformers drops an axis of one as it saves each expert
        tiles.append((*stack, down * across))
    by_row = [(*stack, rows), (*stack, rows, 1)]
    by_column = [(*stack, 1, columns), (*stack, columns)] if stack else []
    if stack and rule.by_column:
        by_row, by_column = [], [*by_column, (*stack, columns, 1)]
    layouts = [
        ("fp8-tensor", (rows, columns), _scalar_shapes(stack)),
        ("fp8-channel", (1, columns), by_row),
        ("fp8-block", block, tiles + (_scalar_shapes(stack) if down == across == 1 else [])),
        ("mxfp8", (1, 32), _block_scale_shapes(weight, (*stack, rows, -(-columns // 32)))),
        ("fp8-tensor", (rows // 2, columns), _half_shapes(weight)),
        ("fp8-channel", (rows, 1), by_column),
        ("fp8-channel", (rows, columns), [tuple(stack)] if stack else []),  # an expert is a channel
    ]
    return [layout for layout in layouts if layout[2]]


def _torchao_note(weight: Entry) -> tuple[str, dict[str, Any]]:
    """Return the class and the settings that torchao noted for a weight, if it did."""
    try:
        note = json.loads(weight.note) if weight.note else {}
        return str(note.get("_type", "")), dict(note.get("_data", {}))
    except (AttributeError, TypeError, ValueError, RecursionError):
        return "unreadable", {}


def _block_scale_shapes(weight: Entry, natural: Shape) -> list[Shape]:
    """Return the shapes that block scales may have. Only torchao swizzles them on disk."""
    if not weight.name.endswith("qdata"):
        return [natural]
    swizzled = _torchao_note(weight)[1].get("is_swizzled_scales")
    if swizzled is None:
        return [natural, *_tiled_shapes(natural)]
    return _tiled_shapes(natural) if swizzled else [natural]


def _scalar_shapes(stack: list[int]) -> list[Shape]:
    return [(), (1,), (1, 1), *((*stack, *(1,) * n) for n in range(3))]


def _half_shapes(weight: Entry) -> list[Shape]:
    """Return the shape of a scale for each half, where an engine has joined w1 and w3."""
    joined = "w13" in weight.name and len(weight.shape) == 3 and weight.shape[1] % 2 == 0
    return [(weight.shape[0], 2)] if joined else []


def _scale_problems(
    entry: Entry | None, what: str, dtypes: tuple[str, ...], shapes: list[Shape]
) -> list[Problem]:
    if entry is None:
        return [Problem("missing-scale", f"the weight is quantised but has no {what}")]
    if entry.dtype not in dtypes:
        return [Problem("misshapen-scale", f"{entry.name} is {entry.dtype}, not {dtypes[0]}")]
    if entry.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes[:3])
        return [Problem("misshapen-scale", f"{entry.name} is {list(entry.shape)}, not {wanted}")]
    return []


def _tiled_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the shapes that scales of `shape`, [..., rows, blocks], may have once swizzled.

    Blackwell reads block scales in tiles of 128 rows by 4 blocks, which are padded.
    """
    *stack, rows, blocks = shape
    down, across = -(-math.prod(stack) * rows // 128), -(-blocks // 4)
    shapes = [(32 * down, 16 * across), (512 * down * across,)]
    return [(*stack, rows // 4, 16 * across), *shapes] if stack and rows % 128 == 0 else shapes


def untiled(scales: NDArray[np.uint8], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return swizzled bytes in their natural order, as an array of `shape`, without the padding."""
    *rows, blocks = shape
    order = "(down across row quarter block) -> (down quarter row) (across block)"
    padded = rearrange(scales.ravel(), order, across=-(-blocks // 4), row=32, quarter=4, block=4)
    return np.ascontiguousarray(padded[: math.prod(rows), :blocks]).reshape(shape)


def weight_name(module: str, weight: str) -> str:
    """Return the plain name of a module's weight. A bare parameter is a module of its own."""
    return f"{module}.weight" if weight.startswith(f"{module}.") else module


def unpacked(module: str, stored: Stored, entries: Mapping[str, Entry]) -> Unpacked:
    """Return the shape that a module's weight has once any packing is undone."""
    weight = stored.parts.get("weight")
    if weight is None:
        return Unpacked(None, True)
    if stored.format in PLAIN_DTYPES.values():
        return Unpacked(weight.shape)
    if stored.format in ("nvfp4", "mxfp4"):
        *stack, rows, size = packed_shape(weight)
        sides = (2 * rows, size) if stored.transposed else (rows, 2 * size)
        return Unpacked((*stack, *sides), True)
    if stored.format != "unknown":
        return Unpacked(weight.shape, True)
    return Unpacked(_undecoded_shape(module, stored, entries), True)


def _undecoded_shape(module: str, stored: Stored, entries: Mapping[str, Entry]) -> Shape | None:
    """Return the shape of a weight in a format that is not dequantised, if the format tells it."""
    weight, scale = stored.parts["weight"], stored.parts.get("scale")
    for kind in ("nf4", "fp4"):
        if state := entries.get(f"{module}.weight.quant_state.bitsandbytes__{kind}"):
            return _noted_shape(state)
    if scale is None or len(weight.shape) != 2:
        return None
    rows, columns = weight.shape
    if (noted := entries.get(f"{module}.weight_shape")) and noted.shape == (2,):
        shape = tuple(noted.read().tolist())  # compressed-tensors
        return shape if shape[0] == rows else None
    if weight.name.endswith(".qweight"):
        zeros, groups = (entries.get(f"{module}.{name}") for name in ("qzeros", "g_idx"))
        if groups and len(groups.shape) == 1 and scale.shape[1:] == (columns,):
            return columns, groups.shape[0]  # GPTQ packs the inputs
        if zeros and scale.shape[1:] == (8 * columns,) and zeros.shape == (scale.shape[0], columns):
            return 8 * columns, rows  # AWQ packs the outputs
        return None
    by_row = scale.shape in ((), (1,), (rows,), (rows, 1))
    is_int8 = weight.dtype == "I8" and weight.name.endswith((".weight", "qdata"))
    return weight.shape if is_int8 and by_row else None


def _noted_shape(state: Entry) -> Shape | None:
    """Return the weight's shape that bitsandbytes keeps as JSON in a tensor of bytes."""
    try:
        shape = parse_object(state.raw(0, MOST_STATE_BYTES).tobytes(), state.name).get("shape")
    except InputError:
        return None
    return tuple(shape) if isinstance(shape, list) and all(type(n) is int for n in shape) else None
