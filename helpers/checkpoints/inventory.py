"""The files and tensors that are really there, and how that differs from what was promised."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from helpers.checkpoints.audit_report import AuditFinding
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.roles import role_of
from helpers.checkpoints.weight_files import INDEX, SINGLE, read_index, weight_files

NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.safetensors")
DRAFT = re.compile(r"(^|\.)mtp")  # a draft head, which from_pretrained passes over in any case


def broken_promises(checkpoint: Checkpoint) -> Iterator[AuditFinding]:
    """Where the index, or the shards' numbering, and the shards disagree."""
    promised: dict[str, list[str]] = defaultdict(list, {shard: [] for shard in checkpoint.shards})
    for name, shard in checkpoint.weight_map.items():
        promised[shard].append(name)
    if checkpoint.index is None and checkpoint.is_folder:
        for stem, total in {m.group(1, 3) for s in promised if (m := NUMBERED.fullmatch(s))}:
            for number in range(1, int(total) + 1):
                promised.setdefault(f"{stem}-{number:05}-of-{total}.safetensors", [])
    for shard, names in sorted(promised.items()):
        if not os.path.exists(checkpoint.folder / shard):
            held = f"; it should hold {len(names):,} tensors, such as {names[0]}" if names else ""
            yield AuditFinding(shard, "missing-shard", f"{shard} is not in the folder{held}")
            continue
        header = checkpoint.header(shard)
        for name in names:
            if name not in header:
                message = f"the index places {name} in {shard}, which lacks it"
                yield AuditFinding(module_of(name), "missing-tensor", message)
        for name, entry in header.items():
            if name not in checkpoint.weight_map:
                message = f"{shard} holds {name}, which the index does not list"
                yield AuditFinding(module_of(name), "unindexed-tensor", message)
            if (winner := checkpoint.entries[name]) is not entry:
                message = f"{shard} holds {name}, but the copy in {winner.path.name} is loaded"
                yield AuditFinding(module_of(name), "duplicate-tensor", message)


def unread_files(checkpoint: Checkpoint) -> list[str]:
    """The folder's other files of weights: variants, adapters, other formats and leftovers."""
    if not checkpoint.is_folder:
        return []
    read = {checkpoint.index, *(checkpoint.folder / shard for shard in checkpoint.shards)}
    return [n for n in weight_files(checkpoint.folder) if checkpoint.folder / n not in read]


def rival_weights(checkpoint: Checkpoint) -> Iterator[AuditFinding]:
    """from_pretrained prefers the single file, so a loader that follows the index differs."""
    index = checkpoint.folder / INDEX
    if not (checkpoint.is_folder and SINGLE in checkpoint.shards and index.exists()):
        return
    places = read_index(index)
    shards = {shard for name, shard in places.items() if not DRAFT.search(name)} - {SINGLE}
    rivals = sorted(shard for shard in shards if (checkpoint.folder / shard).exists())
    if rivals and not checkpoint.config.get("transformers_weights"):
        message = (
            f"from_pretrained reads only {SINGLE}, but {INDEX} leads to other weights, "
            f"such as {rivals[0]}; remove the stale ones"
        )
        yield AuditFinding(SINGLE, "conflicting-files", message)


def module_of(tensor: str) -> str:
    return (role_of(tensor) or tensor.rsplit(".", 1))[0]
