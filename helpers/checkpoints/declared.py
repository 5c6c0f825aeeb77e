"""What a checkpoint's configs say about each module. The tensors may say otherwise."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from helpers.checkpoints.compressed_rules import compressed_rules
from helpers.checkpoints.files import read_json
from helpers.checkpoints.patterns import Names, StartsOrEnds, lineage, respellings
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.roles import EXPERTS
from helpers.checkpoints.rule import PLAIN, Rule, Rules, block_size
from helpers.runtime.errors import InputError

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
EXPERT = re.compile(r"(.*\bexperts)\.(\d+\.)?(.+)")  # all experts, one's number, its layer
OtherNames = Callable[[str], list[str]]


def read_rules(checkpoint: Checkpoint) -> Rules:
    """A function from a module's name to its rule."""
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
            return compressed_rules(section, checkpoint, others)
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
    """The rule under any other method. Older writers keep their settings in a file of their own."""
    if section:
        older = "bitsandbytes" if "load_in_4bit" in section else "unnamed"
        return Rule(("unknown", "plain"), method=str(section.get("quant_method") or older))
    files = ("quantize_config.json", "quant_config.json", "quantization_map.json")
    if "quantization" in checkpoint.config or any((checkpoint.folder / f).exists() for f in files):
        return Rule(("unknown", "plain"), method="unnamed")
    return None


def _other_names(name: str, multimodal: bool) -> list[str]:
    """What else a config may call the module. One loader stacks the experts that another splits."""
    names = [name]
    if (expert := EXPERT.fullmatch(name)) and not expert[2]:
        names += [expert[1], f"{expert[1]}.0.{expert[3].replace('gate_up', 'gate')}"]
    return [other for one in names for other in respellings(one)] if multimodal else names[1:]


def _unless_skipped(
    patterns: Any, config: dict[str, Any], rules: Rules, others: OtherNames, suffix: str = ""
) -> Rules:
    """Apply transformers' list of exceptions. It converts a layer's experts all together."""
    skipped = StartsOrEnds(patterns, config.get("transformers_version"))

    def rule(name: str) -> Rule:
        found, expert = rules(name), EXPERT.fullmatch(name)
        asked = [name] if not expert else [expert[1], name] if expert[2] else [expert[1]]
        if any(one + suffix in skipped for one in asked):
            return PLAIN._replace(block=found.block)
        doubtful = any(one + suffix in skipped for one in (name, *others(name)))
        return found.or_plain() if doubtful else found

    return rule


def _fp8(section: dict[str, Any], config: dict[str, Any], others: OtherNames) -> Rules:
    block = block_size(section.get("weight_block_size"))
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
    """transformers converts the experts, and nothing else."""

    def rule(name: str) -> Rule:
        routed = EXPERTS.search(name) and "shared" not in name
        return Rule(("mxfp4",) if routed else ("mxfp4", "plain"), blanket=True)

    return _unless_skipped(section.get("modules_to_not_convert"), config, rule, others)


def _torchao(section: dict[str, Any], config: dict[str, Any], others: OtherNames) -> Rules:
    """It converts linear layers, and tries its list of exceptions on each parameter's name."""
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
    """`base` is the FP8 checkpoint that it was made from, whose excluded modules may stay FP8."""

    def rule_for(settings: dict[str, Any], blanket: bool) -> Rule:
        algorithm = str(settings.get("quant_algo")).upper()
        format = MODELOPT.get(algorithm, "unknown")
        size = settings.get("group_size") or 128
        block = block_size([size, size]) if format == "fp8-block" else None
        return Rule((format,), block, algorithm in ("NVFP4", "NVFP4_AWQ", "FP8"), blanket, source)

    excluded = Names(section.get("exclude_modules") or section.get("ignore"))
    layers = (section.get("quantized_layers") or {}).items()
    named = {name: rule_for(settings, blanket=True) for name, settings in layers}
    mixed = section.get("quant_algo") in (None, "MIXED_PRECISION")
    usual = None if mixed else rule_for(section, blanket=True)

    def rule(name: str) -> Rule:
        parts = (part for one in (name, *others(name)) for part in lineage(one)) if named else ()
        found = next((named[part] for part in parts if part in named), usual)
        if found and name not in excluded:
            found = found._replace(blanket=name not in named)
            return found.or_plain() if any(one in excluded for one in others(name)) else found
        left = base(name) if base else Rule()
        return Rule((*left.formats, "plain"), left.block, source=source)

    return rule
