"""How the scales of an FP4 or FP8 weight must be laid out, and whether they are."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from helpers.checkpoints.rule import Rule
from helpers.checkpoints.shards import PLAIN_DTYPES, Entry
from helpers.checkpoints.tiles import tiled_shapes

EXPONENTS = ("U8", "F8_E8M0")  # a scale stored as a power of two
DEFAULT_BLOCK = (128, 128)
Shape = tuple[int, ...]


class Problem(NamedTuple):
    code: str
    message: str


class Stored(NamedTuple):
    """A module's format, its tensors by role, the rows and columns of a scale, and its faults."""

    format: str
    parts: Mapping[str, Entry]
    block: tuple[int, int] | None = None
    problems: tuple[Problem, ...] = ()
    transposed: bool = False  # FP4 codes and blocks run down the columns, not along the rows
    tiled: Shape | None = None  # if its scales are swizzled, the shape that they stand for


def packed_shape(weight: Entry) -> Shape:
    """[..., rows, bytes]. gpt-oss gives each block of bytes an axis of its own."""
    if weight.name.endswith("blocks") and len(weight.shape) > 2:
        return (*weight.shape[:-2], math.prod(weight.shape[-2:]))
    return weight.shape


def as_fp4(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    weight, scale, overall = parts["weight"], parts.get("scale"), parts.get("global")
    kind, settings = _described(weight)
    said = next((format for format in rule.formats if format in ("nvfp4", "mxfp4")), None)
    said = {"NVFP4Tensor": "nvfp4", "MXTensor": "mxfp4"}.get(kind, None if kind else said)
    format: str | None
    if kind and (not said or "float4" not in str(settings.get("elem_dtype", "float4"))):
        format = None
    elif scale and scale.dtype == "F8_E4M3":
        format = "nvfp4"
    elif scale and scale.dtype not in EXPONENTS:
        format = said if weight.dtype == "U8" else None  # integer formats have float scales
    else:
        format = "nvfp4" if overall else "mxfp4" if scale else said
    width = 16 if format == "nvfp4" else 32
    if format is None or settings.get("block_size", width) != width:
        return Stored("unknown", parts)
    *stack, rows, size = packed_shape(weight)
    # ModelOpt keeps the experts of Llama 4 and gpt-oss as [experts, in / 2, out].
    transposed = bool(stack and scale and scale.shape == (*stack, -(-2 * rows // width), size))
    natural = (*stack, rows, -(-2 * size // width))
    transposed &= not scale or scale.shape != natural
    shapes = [scale.shape] if scale and transposed else _orders(weight, natural)
    swizzled = scale and not transposed and scale.shape != natural and scale.shape in shapes
    tiled = natural if scale and swizzled and scale.dtype in ("F8_E4M3", *EXPONENTS) else None
    dtypes = ("F8_E4M3", "U8") if format == "nvfp4" else EXPONENTS
    problems = _check(scale, "block scales", dtypes, shapes)
    if (length := 2 * (rows if transposed else size)) % width:
        problems += [Problem("misshapen-scale", f"{length} inputs are no whole blocks of {width}")]
    optional = weight.name.endswith("qdata") and "per_tensor_scale" not in weight.note
    if format == "nvfp4" and (overall or not optional):
        shapes = _scalars(stack) + _halves(weight)
        problems += _check(overall, "global scale", tuple(PLAIN_DTYPES), shapes)
    block = (width, 1) if transposed else (1, width)
    return Stored(format, parts, block, tuple(problems), transposed, tiled)


def as_fp8(parts: Mapping[str, Entry], rule: Rule) -> Stored:
    weight, scale = parts["weight"], parts.get("scale")
    layouts = _fp8_layouts(weight, rule)
    said = [format for format in rule.formats if format.startswith(("fp8-", "mxfp8"))]
    if scale and (scale.name.endswith("_inv") or len(scale.shape) == len(weight.shape) + 2):
        said.append("fp8-block")
    layouts.sort(key=lambda layout: [*said, layout[0]].index(layout[0]))
    dtypes = {"mxfp8": EXPONENTS}
    for format, block, shapes in layouts if scale else []:
        if not _check(scale, "scale", dtypes.get(format, (*PLAIN_DTYPES, *EXPONENTS)), shapes):
            natural = (*weight.shape[:-1], -(-weight.shape[-1] // 32))
            tiled = format == "mxfp8" and parts["scale"].shape != natural
            return Stored(format, parts, block, tiled=natural if tiled else None)
    format, block, shapes = layouts[0]
    if not said:
        format, shapes = "fp8", [shapes[0] for _, _, shapes in layouts]
    problems = _check(scale, "scale", dtypes.get(format, (*PLAIN_DTYPES, *EXPONENTS)), shapes)
    return Stored(format, parts, block, tuple(problems))


def _fp8_layouts(weight: Entry, rule: Rule) -> list[tuple[str, tuple[int, int], list[Shape]]]:
    """Each way to scale the weight: its format, what one scale covers, and the scales' shapes."""
    *stack, rows, columns = weight.shape
    block = rule.block or DEFAULT_BLOCK
    match _described(weight)[1].get("block_size"):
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
        ("fp8-tensor", (rows, columns), _scalars(stack)),
        ("fp8-channel", (1, columns), by_row),
        ("fp8-block", block, tiles + (_scalars(stack) if down == across == 1 else [])),
        ("mxfp8", (1, 32), _orders(weight, (*stack, rows, -(-columns // 32)))),
        ("fp8-tensor", (rows // 2, columns), _halves(weight)),
        ("fp8-channel", (rows, 1), by_column),
        ("fp8-channel", (rows, columns), [tuple(stack)] if stack else []),  # an expert is a channel
    ]
    return [layout for layout in layouts if layout[2]]


def _described(weight: Entry) -> tuple[str, dict[str, Any]]:
    """The class and the settings that torchao noted for a weight, if it did."""
    try:
        note = json.loads(weight.note) if weight.note else {}
        return str(note.get("_type", "")), dict(note.get("_data", {}))
    except (AttributeError, TypeError, ValueError, RecursionError):
        return "unreadable", {}


def _orders(weight: Entry, natural: Shape) -> list[Shape]:
    """The shapes that block scales may have. Only torchao swizzles them on disk."""
    if not weight.name.endswith("qdata"):
        return [natural]
    swizzled = _described(weight)[1].get("is_swizzled_scales")
    if swizzled is None:
        return [natural, *tiled_shapes(natural)]
    return tiled_shapes(natural) if swizzled else [natural]


def _scalars(stack: list[int]) -> list[Shape]:
    return [(), (1,), (1, 1), *((*stack, *(1,) * n) for n in range(3))]


def _halves(weight: Entry) -> list[Shape]:
    """Engines join w1 and w3 into one stack, and keep a scale for each half."""
    joined = "w13" in weight.name and len(weight.shape) == 3 and weight.shape[1] % 2 == 0
    return [(weight.shape[0], 2)] if joined else []


def _check(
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
