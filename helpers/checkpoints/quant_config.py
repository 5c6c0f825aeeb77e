"""What a checkpoint's quantisation config says of each module. The tensors may say otherwise.

Each writer (transformers, torchao, ModelOpt, compressed-tensors) has its own keys, and its own rule
for matching a list of module names.
"""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from helpers.checkpoints.files import read_json
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.shards import PLAIN_DTYPES
from helpers.runtime.errors import InputError

WHOLE_PARTS_SINCE = (5, 21)
MODELOPT = {
    **dict.fromkeys(["NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"], "nvfp4"),
    **dict.fromkeys(["MXFP4", "W4A8_MXFP4_FP8"], "mxfp4"),
    **dict.fromkeys(["FP8_PB_WO", "FP8_BLOCK_SCALES"], "fp8-block"),
    "FP8": "fp8-tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel",
    "MXFP8": "mxfp8",
    "NO_QUANT": "plain",
}
# What DeepSeek-style FP8 checkpoints leave unquantised without saying so.
IMPLICITLY_PLAIN = re.compile(r"head$|\.compressor\.|\.weights_proj$|\.eh_proj$")
# A model's last layer, which transformers passes over when it is given no list.
LAST_LAYER = re.compile(r"(head|score|classifier|proj_out|qa_outputs)$")
EXPERTS = re.compile(r"(^|[._])(experts|moe)[._]")
EXPERT = re.compile(r"(.*\bexperts)\.(\d+\.)?(.+)")  # all experts, one's number, its layer
OtherNames = Callable[[str], list[str]]
COMPRESSED_FLOATS = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}  # by bits, group size
CLASS = re.compile(r"[A-Z]\w+")


class Rule(NamedTuple):
    """The formats that a config allows a module; none means no opinion.

    "plain" is any float, and "unknown" is a quantised format that is not dequantised here.
    """

    formats: tuple[str, ...] = ()
    block: tuple[int, int] | None = None
    calibrated: bool = False  # its activations have a stored scale
    blanket: bool = False  # it covers linear layers in general, and does not name this module
    source: str = "config.json"
    unpacked: bool = False  # it was calibrated, and saved as plain numbers beside its scales
    by_column: bool = False  # a stacked weight's channels are its columns
    divisor: int = 1  # the writer passes over a weight whose sides are no multiples of this
    method: str = ""  # the config's quant_method, where its settings are not understood

    def or_plain(self) -> "Rule":
        """Return the rule, with a plain weight allowed as well."""
        return self._replace(formats=(*self.formats, "plain")) if self.formats else self


Rules = Callable[[str], Rule]
PLAIN = Rule(("plain",))


def _block_size(sizes: Any) -> tuple[int, int] | None:
    """Return a config's block size, such as [128, 128] or "128x128", as rows and columns."""
    if sizes is None:
        return None
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"the block size is {sizes}")
    return rows, columns


class Names:
    """ModelOpt's rule: names, shell wildcards and `re:` patterns.

    A name also covers the modules under it, and the last part of a name stands for the whole.
    """

    def __init__(self, patterns: Any) -> None:
        patterns = _listed(patterns)
        self.regexes = [re.compile(p[3:]) for p in patterns if p.startswith("re:")]
        self.exact = {p.removeprefix("model.") for p in patterns}
        globs = [p for p in patterns if set(p) & set("*?[") and not p.startswith("re:")]
        self.globs = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")

    def __contains__(self, name: str) -> bool:
        return (
            any(part in self.exact or self.globs.match(part) for part in _name_and_parents(name))
            or name.rpartition(".")[2] in self.exact
            or any(regex.match(name) for regex in self.regexes)
        )


class WholeNames:
    """compressed-tensors' rule: a whole name, or a `re:` pattern that matches a name's start."""

    def __init__(self, patterns: Any) -> None:
        self.exact = set(_listed(patterns))
        self.regexes = {p: re.compile(p[3:]) for p in sorted(self.exact) if p.startswith("re:")}

    def best(self, name: str) -> str | None:
        """Return the entry that decides: the name, or else the first pattern in sorted order."""
        if name in self.exact:
            return name
        return next((p for p, regex in self.regexes.items() if regex.match(name)), None)

    def __contains__(self, name: str) -> bool:
        return self.best(name) is not None


class StartsOrEnds:
    """transformers' rule: a regular expression that matches a name's start, or its literal end.

    From release 5.21, the start that matches must stop at a dot or at the name's end.
    """

    def __init__(self, patterns: Any, release: Any = None) -> None:
        self.ends = tuple(_listed(patterns))
        starts = [re.compile(pattern) for pattern in self.ends]
        if not any(start.groups or start.flags != re.UNICODE for start in starts):
            starts = [re.compile("|".join(self.ends) or "(?!)")]  # lists run to thousands of names
        if tuple(map(int, re.findall(r"\d+", str(release))[:2])) >= WHOLE_PARTS_SINCE:
            starts = [re.compile(rf"(?:{one.pattern})(?:(?<=\.)|(?![^.]))") for one in starts]
        self.starts = starts

    def __contains__(self, name: str) -> bool:
        return name.endswith(self.ends) or any(start.match(name) for start in self.starts)


def _name_and_parents(name: str) -> Iterator[str]:
    """Yield the name and then its parents', each with and without the usual "model." in front."""
    name = name.removeprefix("model.")
    while name:
        yield name
        yield f"model.{name}"
        name = name.rpartition(".")[0]


def _multimodal_names(name: str) -> list[str]:
    """Return what a module of a multimodal model may be called once it is loaded.

    transformers moves the parts of such a model about, and a config may use either layout's names.
    """
    inner = re.sub(r"^(model\.|language_model\.)+", "", name)
    prefixes = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")
    return [prefix + inner for prefix in prefixes]


def _listed(patterns: Any) -> list[str]:
    patterns = [patterns] if isinstance(patterns, str) else list(patterns or [])
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("a list of modules holds something that is not a name")
    return patterns


def read_rules(checkpoint: Checkpoint) -> Rules:
    """Return a function from a module's name to its rule."""
    path = checkpoint.folder / "config.json"
    try:
        config = checkpoint.config
        holders = [config, config.get("text_config") or {}]
        keys = ("quantization_config", "compression_config")
        section: Any = next((h[key] for h in holders for key in keys if h.get(key)), {})
        method = section.get("quant_method")
        multimodal = any(key in config for key in ("text_config", "vision_config", "audio_config"))
        others = partial(_other_names, multimodal=multimodal)
        base = _fp8(section, config, others) if method in ("fp8", "fbgemm_fp8") else None
        if os.path.lexists(own := checkpoint.folder / "hf_quant_config.json"):
            path, exported = own, read_json(own)
            return _modelopt(exported.get("quantization", exported), base, own.name, others)
        if "quant_algo" in section:
            return _modelopt(section, base, path.name, others)
        if "config_groups" in section:
            return _compressed_tensors(section, checkpoint, others)
        if method == "mxfp4":
            return _mxfp4(section, config, others)
        if method == "torchao":
            return _torchao(section, config, others)
        usual = _not_understood(checkpoint, section) or (PLAIN if config else Rule())
        return base or (lambda name: usual)
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise InputError(f"{path}: malformed quantisation settings: {error}") from error


def _not_understood(checkpoint: Checkpoint, section: dict[str, Any]) -> Rule | None:
    """Return the rule under any other method. Older writers keep its settings in another file."""
    if section:
        older = "bitsandbytes" if "load_in_4bit" in section else "unnamed"
        return Rule(("unknown", "plain"), method=str(section.get("quant_method") or older))
    files = ("quantize_config.json", "quant_config.json", "quantization_map.json")
    if "quantization" in checkpoint.config or any((checkpoint.folder / f).exists() for f in files):
        return Rule(("unknown", "plain"), method="unnamed")
    return None


def _other_names(name: str, multimodal: bool) -> list[str]:
    """Return what else a config may call the module: loaders stack or split the experts."""
    names = [name]
    if (expert := EXPERT.fullmatch(name)) and not expert[2]:
        names += [expert[1], f"{expert[1]}.0.{expert[3].replace('gate_up', 'gate')}"]
    return [other for one in names for other in _multimodal_names(one)] if multimodal else names[1:]


def _unless_skipped(
    patterns: Any, config: dict[str, Any], rules: Rules, others: OtherNames, suffix: str = ""
) -> Rules:
    """Apply transformers' list of exceptions. It converts a layer's experts all together."""
    skipped = StartsOrEnds(patterns, config.get("transformers_version"))

    def rule(name: str) -> Rule:
        found, expert = rules(name), EXPERT.fullmatch(name)
        asked = [name]
        if expert:
            asked = [expert[1], name] if expert[2] else [expert[1]]
        if any(one + suffix in skipped for one in asked):
            return PLAIN._replace(block=found.block)
        doubtful = any(one + suffix in skipped for one in (name, *others(name)))
        return found.or_plain() if doubtful else found

    return rule


def _fp8(section: dict[str, Any], config: dict[str, Any], others: OtherNames) -> Rules:
    """Return the rules of transformers' `fp8` and `fbgemm_fp8`, and of DeepSeek's releases."""
    block = _block_size(section.get("weight_block_size"))
    formats = ("fp8-block",) if block else ("fp8-tensor", "fp8-channel")
    static = section.get("activation_scheme") == "static"
    usual = Rule(formats, block, static, True, by_column=section["quant_method"] == "fbgemm_fp8")

    def rule(name: str) -> Rule:
        if config.get("expert_dtype") == "fp4" and ".experts." in name:
            return Rule(("mxfp4",), blanket=True)
        return usual.or_plain() if IMPLICITLY_PLAIN.search(name) else usual

    patterns = section.get("modules_to_not_convert") or section.get("ignored_layers")
    return _unless_skipped(patterns, config, rule, others)


def _mxfp4(section: dict[str, Any], config: dict[str, Any], others: OtherNames) -> Rules:
    """Return the rules of transformers' `mxfp4`, which converts only the routed experts."""

    def rule(name: str) -> Rule:
        routed = EXPERTS.search(name) and "shared" not in name
        return Rule(("mxfp4",) if routed else ("mxfp4", "plain"), blanket=True)

    return _unless_skipped(section.get("modules_to_not_convert"), config, rule, others)


def _torchao(section: dict[str, Any], config: dict[str, Any], others: OtherNames) -> Rules:
    """Return torchao's rules. It converts linear layers, and excludes them by parameter name."""
    recipe = section.get("quant_type")
    recipe = recipe.get("default", {}) if isinstance(recipe, dict) else {}
    kind, settings = str(recipe.get("_type")), recipe.get("_data") or {}
    weights = str(settings.get("weight_dtype"))
    formats: tuple[str, ...] = ("unknown",)
    if not recipe or "FqnToConfig" in kind:
        return lambda name: Rule(method="torchao")
    if "NVFP4" in kind:
        formats = ("nvfp4",)
    elif kind.startswith("MX") and "float6" not in weights:
        formats = ("mxfp4",) if "float4" in weights else ("mxfp8",)
    elif kind.startswith("Float8") and "float8" in weights:
        formats = ("fp8-tensor", "fp8-channel", "fp8-block")
    usual = Rule(formats, blanket=True, divisor=int(settings.get("group_size") or 16))

    def rule(name: str) -> Rule:
        in_a_stack = EXPERT.fullmatch(name)  # as transformers holds them, they are no linear layers
        return usual.or_plain() if in_a_stack or LAST_LAYER.search(name) else usual

    return _unless_skipped(section.get("modules_to_not_convert"), config, rule, others, ".weight")


def _modelopt(
    section: dict[str, Any], base: Rules | None, source: str, others: OtherNames
) -> Rules:
    """Return ModelOpt's rules. What it excludes may stay as in `base`, the FP8 original."""

    def rule_for(settings: dict[str, Any], blanket: bool) -> Rule:
        algorithm = str(settings.get("quant_algo")).upper()
        format = MODELOPT.get(algorithm, "unknown")
        size = settings.get("group_size") or 128
        block = _block_size([size, size]) if format == "fp8-block" else None
        return Rule((format,), block, algorithm in ("NVFP4", "NVFP4_AWQ", "FP8"), blanket, source)

    excluded = Names(section.get("exclude_modules") or section.get("ignore"))
    layers = (section.get("quantized_layers") or {}).items()
    named = {name: rule_for(settings, blanket=True) for name, settings in layers}
    mixed = section.get("quant_algo") in (None, "MIXED_PRECISION")
    usual = None if mixed else rule_for(section, blanket=True)

    def rule(name: str) -> Rule:
        found = usual
        if named:
            parts = (part for one in (name, *others(name)) for part in _name_and_parents(one))
            found = next((named[part] for part in parts if part in named), usual)
        if found and name not in excluded:
            found = found._replace(blanket=name not in named)
            return found.or_plain() if any(one in excluded for one in others(name)) else found
        left = base(name) if base else Rule()
        return Rule((*left.formats, "plain"), left.block, source=source)

    return rule


def _compressed_tensors(
    section: dict[str, Any], checkpoint: Checkpoint, other_names: OtherNames
) -> Rules:
    """Return the rules of a compressed-tensors config, as llm-compressor writes it."""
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
    """Return whether the weights are plain. Packed ones have also been saved as "frozen"."""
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
        format = COMPRESSED_FLOATS.get((weights.get("num_bits"), weights.get("group_size")), format)
        if weights.get("num_bits") == 8 and strategy in ("tensor", "channel", "block"):
            format = f"fp8-{strategy}"
    calibrated = bool(inputs) and group["input_activations"].get("dynamic") is not True
    block = _block_size(weights.get("block_structure"))
    return Rule((format,), block, calibrated, unpacked=unpacked or group.get("format") == "dense")


def is_rotated(module: str, config: Mapping[str, Any]) -> bool:
    """Return whether compressed-tensors transforms the module's input or output as it runs."""
    section = config.get("quantization_config") or {}
    groups = (section.get("transform_config") or {}).get("config_groups") or {}
    for group in groups.values():
        for transform in group.get("apply") or ():
            targets = WholeNames(transform.get("targets"))
            targeted = module in targets or any(map(CLASS.fullmatch, targets.exact))
            online = transform.get("location") in ("input", "output")
            if online and targeted and module not in WholeNames(transform.get("ignore")):
                return True
    return False
