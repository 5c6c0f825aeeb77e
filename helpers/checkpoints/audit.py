"""Before serving a checkpoint: what each module really is, and what disagrees with what."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from helpers.checkpoints.adapters import CONV1D_MODELS
from helpers.checkpoints.audit_report import Audit, AuditFinding
from helpers.checkpoints.completeness import against_model
from helpers.checkpoints.declared import read_rules
from helpers.checkpoints.formats import PLAIN, Problem, Stored, holds_codes, identify
from helpers.checkpoints.inventory import (
    broken_promises,
    module_of,
    rival_weights,
    unread_files,
)
from helpers.checkpoints.non_finite import count_non_finite
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.roles import EXPERTS, group_by_module
from helpers.checkpoints.rule import Rule
from helpers.checkpoints.scales import bad_values, live_scales
from helpers.checkpoints.shards import Entry
from helpers.checkpoints.unpacked_shapes import Unpacked, unpacked, weight_name
from helpers.checkpoints.weights import multiplier
from helpers.runtime.text import counted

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
NEVER_PACKED = (*PLAIN, "I64", "BOOL", "C64")
Whole = Mapping[str, tuple[Stored, Rule]]


def audit(folder: str | os.PathLike[str]) -> Audit:
    """Check a checkpoint's files, formats, names, shapes and values against its config.

    Every float is read once, a piece at a time. No weight is decoded.
    """
    checkpoint = Checkpoint(folder)
    findings = [*rival_weights(checkpoint), *broken_promises(checkpoint)]
    rules, entries = read_rules(checkpoint), checkpoint.entries
    conv1d = checkpoint.config.get("model_type") in CONV1D_MODELS
    formats: dict[str, str] = {}
    whole: dict[str, tuple[Stored, Rule]] = {}
    others = dict(entries)
    # A tensor that the index promises in vain is a finding already, so it counts as present.
    tensors = {n: Unpacked(entries[n].shape if n in entries else None) for n in checkpoint}
    for module, names in sorted(group_by_module(checkpoint).items()):
        rule = rules(module)
        if conv1d and ".c_" in module and rule.source == "config.json":  # ModelOpt converts them
            rule = rule.or_plain()
        stored = identify({role: others.pop(n) for role, n in names.items() if n in others}, rule)
        formats[module] = stored.format
        for name in names.values():
            tensors.pop(name, None)
        weight = weight_name(module, names.get("weight") or next(iter(names.values())))
        tensors[weight] = unpacked(module, stored, entries)
        if len(stored.parts) == len(names):  # otherwise the missing tensor is the one finding
            whole[module] = stored, rule
            problems = [
                *_against_config(module, stored, rule),
                *stored.problems,
                *bad_values(stored, rule.unpacked),
            ]
            findings += [AuditFinding(module, *problem) for problem in problems]
    for name in [name for name, entry in others.items() if _may_be_packed(entry, formats)]:
        formats[name] = "unknown"
        del others[name]
    findings += [*_lacking_input_scales(whole), *_fused_scales(whole)]
    if any(rule.formats != ("plain",) for _, rule in whole.values()):
        findings += _other_scales(others)
    known = {(finding.module, finding.code) for finding in findings}
    findings += [f for f in _non_finite(entries, whole) if (f.module, f.code) not in known]
    misfits, skipped = against_model(checkpoint, tensors)
    return Audit(
        dict(sorted(formats.items())),
        (*findings, *misfits),
        len(entries),
        {name: PLAIN.get(e.dtype, e.dtype.lower()) for name, e in sorted(others.items())},
        tuple(unread_files(checkpoint)),
        (*_skipped(whole), *skipped),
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


def _lacking_input_scales(modules: Whole) -> Iterator[AuditFinding]:
    """A checkpoint with no input scale at all is taken for a weight-only one."""
    calibrated = _calibrated(modules)
    if any(calibrated.values()):
        for name in (name for name, scaled in calibrated.items() if not scaled):
            yield AuditFinding(name, "missing-scale", "it has no input scale, though its peers do")


def _other_scales(tensors: Mapping[str, Entry]) -> Iterator[AuditFinding]:
    """Yield what is wrong with AWQ's scales, and with the KV cache's where attention holds them."""
    for name, entry in tensors.items():
        module, _, role = name.rpartition(".")
        if role in ("k_scale", "v_scale", "pre_quant_scale"):
            problems = bad_values(Stored("fp32", {"k_scale": entry}))
            yield from (AuditFinding(module, *problem) for problem in problems)


def _non_finite(entries: Mapping[str, Entry], modules: Whole) -> Iterator[AuditFinding]:
    """Yield each tensor with NaN or infinity, except packed bits and scales already examined."""
    passed: set[str] = set()
    for stored, rule in modules.values():
        passed.update(entry.name for entry in live_scales(stored, rule.unpacked))
        if holds_codes(stored, rule):
            passed.add(stored.parts["weight"].name)
    for name in sorted(entries.keys() - passed, key=lambda n: (entries[n].path, entries[n].start)):
        counts = zip(count_non_finite(entries[name]), ("NaN", "infinite value"), strict=True)
        if found := " and ".join(counted(count, kind) for count, kind in counts if count):
            code = "non-finite-scale" if "scale" in name.rpartition(".")[2] else "non-finite-weight"
            yield AuditFinding(module_of(name), code, f"{name} has {found}")


def _fused_scales(modules: Whole) -> Iterator[AuditFinding]:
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
                yield AuditFinding(name, "fused-scale-mismatch", message)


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
