"""Before serving a checkpoint: what each module really is, and what disagrees with what."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from helpers.checkpoints.declared import Rule, read_rules
from helpers.checkpoints.formats import PLAIN, Problem, Stored, group_by_module, identify, role_of
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.scales import bad_values
from helpers.checkpoints.shards import Entry
from helpers.checkpoints.weights import multiplier
from helpers.errors import one_line

# Layers that engines join into one matrix, which then has one global scale.
FUSED = {
    member: group
    for group in [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")]
    for member in group
}
# These have a matrix for a weight, but are often no linear layer: embeddings and MoE routers.
MAYBE_NOT_LINEAR = re.compile(r"(embed\w*|emb|wte|wpe|shared|gate|router|attention_bias)$")
NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.safetensors")
SHOWN = 10  # findings of one code in the text report


class Finding(NamedTuple):
    """`module` is a file's name for `missing-shard`. The manual lists the codes."""

    module: str
    code: str
    message: str


@dataclass(frozen=True, repr=False)
class Audit:
    """Each module's format, and the findings."""

    modules: Mapping[str, str]
    findings: tuple[Finding, ...]

    def __repr__(self) -> str:
        kinds = Counter((format, re.sub(r"\b\d+\b", "*", n)) for n, format in self.modules.items())
        lines = [
            f"{count:>7,}  {format:<12}{name}" for (format, name), count in sorted(kinds.items())
        ]
        return "\n".join([*map(one_line, lines), "", self.summary()])

    def summary(self) -> str:
        """The findings, with only the first few of each code."""
        lines = []
        for code, count in Counter(finding.code for finding in self.findings).items():
            lines.append(f"{code} ({count:,}):")
            alike = [finding for finding in self.findings if finding.code == code]
            lines += [f"  {finding.module}: {finding.message}" for finding in alike[:SHOWN]]
            lines += [f"  and {count - SHOWN:,} more; --json lists them all"] * (count > SHOWN)
        total, unknown = len(self.findings), sum(f == "unknown" for f in self.modules.values())
        lines.append(f"{len(self.modules):,} modules, {total:,} finding{'s' * (total != 1)}")
        if unknown:
            lines[-1] += f"; {unknown:,} in an unknown format, whose scales were not checked"
        return "\n".join(map(one_line, lines))


def audit(folder: str | os.PathLike[str]) -> Audit:
    """Examine a checkpoint from its headers, configs and scales. No whole weight is read."""
    checkpoint = Checkpoint(folder)
    rules = read_rules(checkpoint)
    entries, findings = _inventory(checkpoint)
    formats: dict[str, str] = {}
    whole: dict[str, tuple[Stored, Rule]] = {}
    for module, names in sorted(group_by_module(checkpoint.weight_map | entries).items()):
        rule = rules(module)
        stored = identify({role: entries[n] for role, n in names.items() if n in entries}, rule)
        formats[module] = stored.format
        if len(stored.parts) == len(names):  # otherwise the missing tensor is the one finding
            whole[module] = stored, rule
            problems = [
                *_against_config(module, stored, rule),
                *stored.problems,
                *bad_values(stored),
            ]
            findings += [Finding(module, *problem) for problem in problems]
    findings += [*_lacking_input_scales(whole), *_fused_scales(whole)]
    return Audit(formats, tuple(findings))


def _inventory(checkpoint: Checkpoint) -> tuple[dict[str, Entry], list[Finding]]:
    """The tensors that are really there, and how that differs from what was promised."""
    promised: dict[str, list[str]] = defaultdict(list)
    for name, shard in checkpoint.weight_map.items():
        promised[shard].append(name)
    if checkpoint.index is None and checkpoint.is_folder:
        for stem, total in {m.group(1, 3) for s in promised if (m := NUMBERED.fullmatch(s))}:
            for number in range(1, int(total) + 1):
                promised.setdefault(f"{stem}-{number:05}-of-{total}.safetensors", [])
    entries: dict[str, Entry] = {}
    findings = []
    for shard, names in sorted(promised.items()):
        if not os.path.exists(checkpoint.folder / shard):
            held = f"; it should hold {len(names):,} tensors, such as {names[0]}" if names else ""
            findings.append(Finding(shard, "missing-shard", f"{shard} is not in the folder{held}"))
            continue
        header = checkpoint.header(shard)
        entries |= {name: header[name] for name in names if name in header}
        for name in names:
            if name not in header:
                message = f"the index places {name} in {shard}, which lacks it"
                findings.append(Finding(_module_of(name), "missing-tensor", message))
        for name in header:
            if name not in checkpoint:
                entries[name] = header[name]
                message = f"{shard} holds {name}, which the index does not list"
                findings.append(Finding(_module_of(name), "unindexed-tensor", message))
    return entries, findings


def _module_of(tensor: str) -> str:
    return (role_of(tensor) or tensor.rsplit(".", 1))[0]


def _against_config(module: str, stored: Stored, rule: Rule) -> Iterator[Problem]:
    plain = stored.format in PLAIN.values()
    actual = "plain" if plain else stored.format
    if not rule.formats or actual in rule.formats or "unknown" in (actual, *rule.formats):
        return
    said = " or ".join(format for format in rule.formats if format != "plain")
    if plain:
        dimensions = len(stored.parts["weight"].shape)
        linear = dimensions == 2 and not MAYBE_NOT_LINEAR.search(module)
        if linear or (dimensions > 1 and not rule.blanket):
            yield Problem("stored-plain", f"{rule.source} says {said}, but it is {stored.format}")
    elif not said:
        yield Problem("stored-quantised", f"{rule.source} leaves it plain, but it is {actual}")
    else:
        yield Problem("format-mismatch", f"{rule.source} says {said}, but it is {actual}")


def _lacking_input_scales(modules: Mapping[str, tuple[Stored, Rule]]) -> Iterator[Finding]:
    """A checkpoint with no input scale at all is taken for a weight-only one."""
    calibrated = {n: s for n, (s, rule) in modules.items() if rule.calibrated and s.block}
    if any("input" in stored.parts for stored in calibrated.values()):
        for name, stored in calibrated.items():
            if "input" not in stored.parts:
                yield Finding(name, "missing-scale", "it has no input scale, though its peers do")


def _fused_scales(modules: Mapping[str, tuple[Stored, Rule]]) -> Iterator[Finding]:
    groups: dict[tuple[str, tuple[str, ...]], dict[str, float]] = defaultdict(dict)
    for name, (stored, _) in modules.items():
        parent, _, last = name.rpartition(".")
        overall = stored.parts.get("global")
        if last in FUSED and overall and stored.format == "nvfp4" and not stored.problems:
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
