"""Find absent and surplus layers and experts from names alone, where no model can be built."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from helpers.checkpoints.audit_report import AuditFinding
from helpers.checkpoints.blueprint import MOST_LAYERS, layer_count, sections

# A numbered block with modules inside it. An nn.Sequential leaves gaps, but has no such depth.
LAYER = re.compile(r"((?:.*?\.)??(?:layers?|h|blocks?))\.(\d{1,4})\.\w+\.")
EXPERT = re.compile(r"(.*\.experts)\.(\d{1,4})\.(.+)")
TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_layers", "num_mtp_layers")


def draft_layers(settings: Mapping[str, Any]) -> int:
    """Return how many layers for multi-token prediction may follow the model's own."""
    counts = (section.get(key) for section in sections(settings) for key in DRAFT_COUNTS)
    return max((count for count in counts if type(count) is int), default=0)


def misnumbered(names: Collection[str], settings: Mapping[str, Any]) -> Iterator[AuditFinding]:
    """Yield the gaps in each list of layers or experts, and what the config's counts rule out."""
    text = next((settings[k] for k in TEXT_SECTIONS if isinstance(settings.get(k), dict)), settings)
    if "block_configs" not in text:  # there, a layer may be a no-op with no tensors
        yield from _layers(names, layer_count(text), draft_layers(settings))
    count = next((text[key] for key in EXPERT_COUNTS if type(text.get(key)) is int), 0)
    yield from _experts(names, min(count, MOST_LAYERS))


def _layers(names: Collection[str], count: int | None, drafts: int) -> Iterator[AuditFinding]:
    lists: dict[str, Counter[int]] = defaultdict(Counter)
    for match in filter(None, map(LAYER.match, names)):
        lists[match[1]][int(match[2])] += 1
    counted = None  # the list that the config's count is about
    if count and lists:
        fitting = [name for name, seen in lists.items() if count <= max(seen) + 1 <= count + drafts]
        counted = max(fitting or lists, key=lambda name: lists[name].total())
    for name, seen in lists.items():
        wanted, why = range(min(seen), max(seen)), "the layers around it are stored"
        if count and name == counted:
            wanted, why = range(min(count, MOST_LAYERS)), f"config.json has {count:,} layers"
            for number in sorted(n for n in seen if n >= count + drafts):
                yield AuditFinding(f"{name}.{number}", "extra-layer", f"it is stored, but {why}")
        for number in (n for n in wanted if n not in seen):
            yield AuditFinding(f"{name}.{number}", "missing-layer", f"it has no tensor, but {why}")


def _experts(names: Collection[str], count: int) -> Iterator[AuditFinding]:
    lists: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for match in filter(None, map(EXPERT.fullmatch, names)):
        if match[3].endswith(".weight"):
            lists[match[1]][match[3].removesuffix(".weight")].add(int(match[2]))
    for name, parts in lists.items():
        total = max(count, 1 + max(map(max, parts.values())))
        for part, seen in parts.items():
            for number in (n for n in range(total) if n not in seen):
                message = f"its weight is absent, though {len(seen):,} other experts have theirs"
                yield AuditFinding(f"{name}.{number}.{part}", "missing-tensor", message)
