"""The checkpoints that a transformers model may have been loaded from.

A model records its folder or hub id, and some releases add the commit. None records the
`cache_dir`, `subfolder` or `variant`, so every set of weights there is a candidate.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from helpers.checkpoints.hub import open_checkpoint
from helpers.checkpoints.reader import Checkpoint
from helpers.runtime.errors import InputError

VARIANT = re.compile(r"model\.[^.]+\.safetensors|model\.safetensors\.index\.[^.]+\.json")
SHARD = re.compile(r"-\d{5}-of-\d{5}")


class Origins(NamedTuple):
    """`certain` says that what was loaded is known to be one of the `candidates`."""

    candidates: list[Checkpoint]
    certain: bool


def origins_of(model: Any) -> Origins:
    """Return the readable checkpoints in the model's folder, or in its hub id's snapshots."""
    source = getattr(model, "name_or_path", "")
    if not source:
        raise InputError("the model does not say where it came from; pass its checkpoint")
    folder, commit = Path(source).expanduser(), getattr(model.config, "_commit_hash", None)
    local = folder.exists()
    paths = [p for root in ([folder] if local else _snapshots(source, commit)) for p in _sets(root)]
    candidates, errors = [], []
    for path in paths:
        try:
            candidates.append(_whole(Checkpoint(path)))
        except InputError as error:
            errors.append(error)
    if candidates:
        return Origins(candidates, certain=not errors and (local or bool(commit)))
    if local:
        raise errors[0]
    return Origins([open_checkpoint(source, lambda _: True, commit)], certain=False)


def location(checkpoint: Checkpoint) -> Path:
    """Return the path that opens this checkpoint again."""
    if checkpoint.is_folder:
        return checkpoint.folder
    return checkpoint.index or checkpoint.folder / checkpoint.shards[0]


def _snapshots(repository: str, commit: str | None) -> list[Path]:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    return sorted(folder.glob(commit or "*"))


def _sets(root: Path) -> list[Path]:
    """Return each folder of weights under `root`, and each variant in one."""
    paths = []
    for folder in sorted({root, *(config.parent for config in root.rglob("config.json"))}):
        files = sorted(file for file in folder.glob("*") if not SHARD.search(file.name))
        variants = [file for file in files if VARIANT.fullmatch(file.name)]
        has_usual = any(
            ".safetensors" in file.name or file.name.startswith("pytorch_model")
            for file in files
            if file not in variants
        )
        paths += [folder] * has_usual + variants
    return paths or [root]


def _whole(checkpoint: Checkpoint) -> Checkpoint:
    for shard in checkpoint.shards:
        checkpoint.header(shard)  # raises for an absent or damaged shard
    return checkpoint
