"""What a checkpoint's configs say about each module. The tensors may say otherwise."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from helpers.checkpoints.files import read_json
from helpers.checkpoints.reader import Checkpoint
from helpers.errors import InputError

MODELOPT = {
    **dict.fromkeys(["NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"], "nvfp4"),
    **dict.fromkeys(["MXFP4", "W4A8_MXFP4_FP8"], "mxfp4"),
    **dict.fromkeys(["FP8_PB_WO", "FP8_BLOCK_SCALES"], "fp8-block"),
    "FP8": "fp8-tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel",
}
# What DeepSeek-style FP8 checkpoints leave unquantised without saying so.
IMPLICITLY_PLAIN = re.compile(r"head$|\.compressor\.|\.weights_proj$|\.eh_proj$")


class Rule(NamedTuple):
    """The formats that a config allows a module. "plain" is any float; none means no opinion."""

    formats: tuple[str, ...] = ()
    block: tuple[int, int] | None = None
    calibrated: bool = False  # its activations have a stored scale
    blanket: bool = False  # it covers linear layers in general, and does not name this module
    source: str = "config.json"


Rules = Callable[[str], Rule]
PLAIN = Rule(("plain",))


def read_rules(checkpoint: Checkpoint) -> Rules:
    """A function from a module's name to its rule."""
    path = checkpoint.folder / "config.json"
    try:
        config = checkpoint.config
        holders = [config, config.get("text_config") or {}]
        keys = ("quantization_config", "compression_config")
        section: Any = next((h[key] for h in holders for key in keys if h.get(key)), {})
        method = section.get("quant_method")
        base = _fp8(section, config) if method == "fp8" else None
        if os.path.lexists(own := checkpoint.folder / "hf_quant_config.json"):
            path, exported = own, read_json(own)
            return _modelopt(exported.get("quantization", exported), base, own.name)
        if "quant_algo" in section:
            return _modelopt(section, base, path.name)
        if "config_groups" in section:
            return _compressed_tensors(section)
        if method == "mxfp4":
            skipped = Names(section.get("modules_to_not_convert"))
            return lambda name: PLAIN if name in skipped else Rule(("mxfp4",), blanket=True)
        return base or (lambda name: Rule(("unknown",)) if section else PLAIN if config else Rule())
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise InputError(f"{path}: malformed quantisation settings: {error}") from error


class Names:
    """A list of module names, globs and `re:` patterns. A name also covers the modules under it."""

    def __init__(self, patterns: Any) -> None:
        patterns = [patterns] if isinstance(patterns, str) else patterns or []
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError("a list of modules holds something that is not a name")
        self.regexes = [re.compile(p[3:]) for p in patterns if p.startswith("re:")]
        self.exact = {p.removeprefix("model.") for p in patterns}
        globs = [p for p in patterns if "*" in p and not p.startswith("re:")]
        self.globs = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")

    def __contains__(self, name: str) -> bool:
        return (
            any(part in self.exact or self.globs.match(part) for part in _lineage(name))
            or name.rpartition(".")[2] in self.exact
            or any(regex.match(name) for regex in self.regexes)
        )


def _lineage(name: str) -> Iterator[str]:
    """The name and then its parents', each with and without the usual "model." in front."""
    name = name.removeprefix("model.")
    while name:
        yield name
        yield f"model.{name}"
        name = name.rpartition(".")[0]


def _block(sizes: Any) -> tuple[int, int] | None:
    if sizes is None:
        return None
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"the block size is {sizes}")
    return rows, columns


def _fp8(section: dict[str, Any], config: dict[str, Any]) -> Rules:
    block = _block(section.get("weight_block_size"))
    skipped = Names(section.get("modules_to_not_convert") or section.get("ignored_layers"))
    formats = ("fp8-block",) if block else ("fp8-tensor", "fp8-channel")
    usual = Rule(formats, block, section.get("activation_scheme") == "static", blanket=True)

    def rule(name: str) -> Rule:
        if name in skipped:
            return PLAIN._replace(block=block)
        if config.get("expert_dtype") == "fp4" and ".experts." in name:
            return Rule(("mxfp4",), blanket=True)
        return (
            usual._replace(formats=(*formats, "plain")) if IMPLICITLY_PLAIN.search(name) else usual
        )

    return rule


def _modelopt(section: dict[str, Any], base: Rules | None, source: str) -> Rules:
    """`base` is the FP8 checkpoint that it was made from, whose excluded modules may stay FP8."""

    def rule_for(settings: dict[str, Any], blanket: bool) -> Rule:
        algorithm = str(settings.get("quant_algo")).upper()
        format = MODELOPT.get(algorithm, "unknown")
        size = settings.get("group_size") or 128
        block = _block([size, size]) if format == "fp8-block" else None
        return Rule((format,), block, algorithm in ("NVFP4", "NVFP4_AWQ", "FP8"), blanket, source)

    excluded = Names(section.get("exclude_modules") or section.get("ignore"))
    layers = (section.get("quantized_layers") or {}).items()
    named = {name: rule_for(settings, blanket=True) for name, settings in layers}
    mixed = section.get("quant_algo") in (None, "MIXED_PRECISION")
    usual = None if mixed else rule_for(section, blanket=True)

    def rule(name: str) -> Rule:
        found = next((named[part] for part in _lineage(name) if part in named), usual)
        if found and name not in excluded:
            return found._replace(blanket=name not in named)
        left = base(name) if base else Rule()
        return Rule((*left.formats, "plain"), left.block, source=source)

    return rule


def _compressed_tensors(section: dict[str, Any]) -> Rules:
    if section.get("format") == "dense" or section.get("quantization_status") == "frozen":
        return lambda name: Rule(("unknown",))  # calibrated, but saved without compression
    ignored = Names(section.get("ignore"))
    groups = [(Names(g.get("targets")), _scheme(g)) for g in section["config_groups"].values()]
    groups.sort(key=lambda group: bool(group[0].regexes))  # a name outranks a pattern
    by_class = [(n, r) for names, r in groups for n in names.exact if re.fullmatch(r"[A-Z]\w+", n)]
    fallback = next((r._replace(blanket=True) for n, r in by_class if n == "Linear"), None)
    fallback = fallback or (Rule() if by_class else PLAIN)

    def rule(name: str) -> Rule:
        if name in ignored:
            return PLAIN
        return next((found for names, found in groups if name in names), fallback)

    return rule


def _scheme(group: dict[str, Any]) -> Rule:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights:
        return PLAIN
    kind = weights.get("type"), weights.get("num_bits"), weights.get("group_size")
    format = {("float", 4, 16): "nvfp4", ("float", 4, 32): "mxfp4"}.get(kind, "unknown")
    strategy = weights.get("strategy") or "tensor"
    if kind[:2] == ("float", 8) and strategy in ("tensor", "channel", "block"):
        format = f"fp8-{strategy}"
    calibrated = bool(inputs) and group["input_activations"].get("dynamic") is not True
    return Rule((format,), _block(weights.get("block_structure")), calibrated)
