"""Before serving a checkpoint: what each module really is, and what disagrees with what."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from helpers.checkpoints.audit_report import SHOWN, Audit, Finding
from helpers.checkpoints.declared import read_rules
from helpers.checkpoints.formats import PLAIN, Problem, Stored, identify
from helpers.checkpoints.inventory import NUMBERED, broken_promises, rival_weights, unread_files
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.roles import EXPERTS, group_by_module
from helpers.checkpoints.rule import Rule
from helpers.checkpoints.scales import bad_values
from helpers.checkpoints.shards import Entry
from helpers.checkpoints.weights import multiplier

__all__ = ["FUSED", "MAYBE_NOT_LINEAR", "NUMBERED", "SHOWN", "Audit", "Finding", "audit"]

# Layers that engines join into one matrix, which then has one global scale.
FUSED = {
    member: group
    for group in [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")]
    for member in group
}
# These have a matrix for a weight, but are often no linear layer: embeddings, MoE routers, and the
# rotations that compressed-tensors attaches to a layer's input or output.
MAYBE_NOT_LINEAR = re.compile(
    r"(embed\w*|emb|wte|wpe|shared|gate|router(\.layer)?|attention_bias|_proj\.\w+_(in|out)put)$"
)
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")  # their c_attn, c_fc and c_proj are not Linear
NEVER_PACKED = (*PLAIN, "I64", "BOOL", "C64")
Whole = Mapping[str, tuple[Stored, Rule]]


def audit(folder: str | os.PathLike[str]) -> Audit:
    """Examine a checkpoint from its headers, configs and scales. No weight is decoded."""
    checkpoint = Checkpoint(folder)
    findings = [*rival_weights(checkpoint), *broken_promises(checkpoint)]
    rules, entries = read_rules(checkpoint), checkpoint.entries
    conv1d = checkpoint.config.get("model_type") in CONV1D_MODELS
    formats: dict[str, str] = {}
    whole: dict[str, tuple[Stored, Rule]] = {}
    others = dict(entries)
    for module, names in sorted(group_by_module(checkpoint).items()):
        rule = rules(module)
        if conv1d and ".c_" in module and rule.source == "config.json":  # ModelOpt converts them
            rule = rule.or_plain()
        stored = identify({role: others.pop(n) for role, n in names.items() if n in others}, rule)
        formats[module] = stored.format
        if len(stored.parts) == len(names):  # otherwise the missing tensor is the one finding
            whole[module] = stored, rule
            problems = [
                *_against_config(module, stored, rule),
                *stored.problems,
                *bad_values(stored, rule.unpacked),
            ]
            findings += [Finding(module, *problem) for problem in problems]
    for name in [name for name, entry in others.items() if _may_be_packed(entry, formats)]:
        formats[name] = "unknown"
        del others[name]
    findings += [*_lacking_input_scales(whole), *_fused_scales(whole)]
    if any(rule.formats != ("plain",) for _, rule in whole.values()):
        findings += _cache_scales(others)
    return Audit(
        dict(sorted(formats.items())),
        tuple(findings),
        len(entries),
        {name: PLAIN.get(e.dtype, e.dtype.lower()) for name, e in sorted(others.items())},
        tuple(unread_files(checkpoint)),
        tuple(_skipped(whole)),
    )


def _may_be_packed(entry: Entry, modules: Mapping[str, str]) -> bool:
    """Whether a tensor of an unknown name may be a quantised weight, and not a module's extra."""
    if entry.dtype in NEVER_PACKED or entry.name.endswith("zero_point"):
        return False
    return len(entry.shape) > (entry.name.rpartition(".")[0] in modules)


def _against_config(module: str, stored: Stored, rule: Rule) -> Iterator[Problem]:
    plain = stored.format in PLAIN.values()
    actual = "plain" if plain else stored.format
    if not rule.formats or actual in rule.formats:
        return
    said = " or ".join(format for format in rule.formats if format != "plain")
    said = f"{rule.source} says {said.replace('unknown', 'quantised')}" if said else ""
    if plain:
        if not _is_covered(module, stored.parts["weight"], rule):
            return
        if not rule.unpacked:
            yield Problem("stored-plain", f"{said}, but it is {stored.format}")
        elif "scale" not in stored.parts:
            yield Problem("missing-scale", f"{said} once it is loaded, but it has no scale")
    elif actual == "unknown" and (stored.problems or len(stored.parts) == 1):
        return  # too little of it is there to say what it is
    elif not said:
        actual = actual.replace("unknown", "in an unknown packed format")
        yield Problem("stored-quantised", f"{rule.source} leaves it plain, but it is {actual}")
    elif "unknown" not in rule.formats:
        yield Problem("format-mismatch", f"{said}, but it is {actual}")


def _is_covered(module: str, weight: Entry, rule: Rule) -> bool:
    """Whether a rule for quantised layers reaches this weight, of one layer or a stack."""
    if len(weight.shape) < 2 or any(side % rule.divisor for side in weight.shape[-2:]):
        return False
    if not rule.blanket:
        return True
    bare = weight.name == module
    if len(weight.shape) == 3:
        return bare or (bool(EXPERTS.search(f"{module}.")) and "conv" not in module)
    if bare:
        return ".experts.mlp." in module  # DBRX lays its experts end to end in one matrix
    return len(weight.shape) == 2 and not MAYBE_NOT_LINEAR.search(module)


def _calibrated(modules: Whole) -> dict[str, bool]:
    """For each module whose activations should have a stored scale, whether they do."""
    return {
        n: "input" in s.parts for n, (s, rule) in modules.items() if rule.calibrated and s.block
    }


def _lacking_input_scales(modules: Whole) -> Iterator[Finding]:
    """A checkpoint with no input scale at all is taken for a weight-only one."""
    calibrated = _calibrated(modules)
    if any(calibrated.values()):
        for name in (name for name, scaled in calibrated.items() if not scaled):
            yield Finding(name, "missing-scale", "it has no input scale, though its peers do")


def _cache_scales(tensors: Mapping[str, Entry]) -> Iterator[Finding]:
    """compressed-tensors hangs the KV cache's scales on attention itself, which has no weight."""
    for name, entry in tensors.items():
        module, _, role = name.rpartition(".")
        if role in ("k_scale", "v_scale"):
            yield from (Finding(module, *p) for p in bad_values(Stored("fp32", {role: entry})))


def _fused_scales(modules: Whole) -> Iterator[Finding]:
    groups: dict[tuple[str, tuple[str, ...]], dict[str, float]] = defaultdict(dict)
    for name, (stored, _) in modules.items():
        parent, _, last = name.rpartition(".")
        overall = stored.parts.get("global")
        if last not in FUSED or not overall or overall.name.endswith("per_tensor_scale"):
            continue  # torchao gives each layer a global scale of its own
        if stored.format == "nvfp4" and not stored.problems:
            values = multiplier(overall)
            if values.numel() == 1 and 0 < (value := values.item()) < math.inf:
                groups[parent, FUSED[last]][name] = value
    for scales in groups.values():
        usual = Counter(scales.values()).most_common(1)[0][0]
        listed = ", ".join(f"{name.rpartition('.')[2]} {v:.6g}" for name, v in scales.items())
        for name, value in scales.items():
            if not math.isclose(value, usual, rel_tol=1e-5):
                message = f"engines fuse these under one global scale, but they differ: {listed}"
                yield Finding(name, "fused-scale-mismatch", message)


def _skipped(modules: Whole) -> Iterator[str]:
    rules = {rule for _, rule in modules.values()}
    if methods := sorted({rule.method for rule in rules if rule.method}):
        yield f"which modules should be quantised, as {methods[0]} settings are not interpreted"
    elif rules == {Rule()}:
        yield "which modules should be quantised, as no config says"
    elif any(not rule.formats for rule in rules):
        yield "which modules should be quantised, where the config goes by class"
    if any(rule.unpacked for rule in rules):
        yield "the shapes of scales, as the weights were saved without compression"
    if (calibrated := _calibrated(modules)) and not any(calibrated.values()):
        yield "input scales, as there are none; it is taken for a weight-only checkpoint"
