"""Find a checkpoint from a path, a hub id or a loaded model. Only data is fetched, never code."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from helpers.checkpoints.files import read_json
from helpers.checkpoints.reader import INDEX, SINGLE, Checkpoint, named_by, read_index, why_none
from helpers.numerics.report import noting_failure
from helpers.runtime.errors import InputError
from helpers.runtime.text import in_short

VARIANT = re.compile(r"model\.[^.]+\.safetensors|model\.safetensors\.index\.[^.]+\.json")
SHARD = re.compile(r"-\d{5}-of-\d{5}")


class Origins(NamedTuple):
    """The checkpoints that a model may come from. If `certain`, it does come from one of them."""

    candidates: list[Checkpoint]
    certain: bool


def is_hub_id(name: str) -> bool:
    """Return whether the hub's client would take this for a repository's name. Nothing is asked."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def open_checkpoint(
    source: str, wanted: Callable[[str], object], revision: str | None = None
) -> Checkpoint:
    """Open a local checkpoint, or fetch a hub id's config and the shards with a `wanted` tensor."""
    if Path(source).expanduser().exists():
        return Checkpoint(source)
    if not is_hub_id(source):
        raise InputError(f"{source}: no such folder, and it is not a hub id")
    from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

    try:
        folder = _fetch(source, wanted, revision)
    except InputError:
        raise
    except GatedRepoError as error:
        raise InputError(
            f"{source}: the repository is gated; ask for access on its page, then `hf auth login`"
        ) from error
    except RemoteEntryNotFoundError as error:
        raise InputError(f"{source}: {_what_it_lacks(source, error.response.url.path)}") from error
    except Exception as error:  # the hub client's errors, its own and httpx's, share no base class
        cause = in_short(error, first_line=True)
        raise InputError(
            f"{source}: no such folder, and the hub did not give it: {cause}"
        ) from error
    return Checkpoint(folder)


def origins_of(model: Any) -> Origins:
    """Return the readable checkpoints in a transformers model's folder, or in the hub's cache.

    A model records its folder or hub id, and some releases add the commit. None records the
    `cache_dir`, `subfolder` or `variant`, so every set of weights there is a candidate. The hub is
    asked only if its cache holds none.
    """
    source = getattr(model, "name_or_path", "")
    if not source:
        raise InputError("the model does not say where it came from; pass its checkpoint")
    folder, commit = Path(source).expanduser(), getattr(model.config, "_commit_hash", None)
    local = folder.exists()
    roots = [folder] if local else _cached_snapshots(source, commit)
    candidates, errors = [], []
    for path in [path for root in roots for path in _sets_of_weights(root)]:
        try:
            checkpoint = Checkpoint(path)
            for shard in checkpoint.shards:
                checkpoint.header(shard)
        except InputError as error:
            errors.append(error)
        else:
            candidates.append(checkpoint)
    if candidates:
        return Origins(candidates, certain=not errors and (local or bool(commit)))
    if local:
        raise errors[0]
    return Origins([open_checkpoint(source, lambda _: True, commit)], certain=False)


def _cached_snapshots(repository: str, commit: str | None) -> list[Path]:
    """Return the default cache's folders for one commit of a repository, or for all of them."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    return sorted(folder.glob(commit or "*"))


def _sets_of_weights(root: Path) -> list[Path]:
    """Return each folder of weights under `root`, and each variant in one."""
    paths = []
    for folder in sorted({root, *(config.parent for config in root.rglob("config.json"))}):
        files = sorted(file for file in folder.glob("*") if not SHARD.search(file.name))
        variants = [file for file in files if VARIANT.fullmatch(file.name)]
        others = [file.name for file in files if file not in variants]
        if any(".safetensors" in name or name.startswith("pytorch_model") for name in others):
            paths.append(folder)
        paths += variants
    return paths or [root]


def _fetch(source: str, wanted: Callable[[str], object], revision: str | None) -> Path:
    """Download the config, the index and the wanted shards, and return their folder."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    download = partial(hf_hub_download, revision=revision) if revision else hf_hub_download
    config = Path(download(source, "config.json"))

    def fetch(name: str) -> Path:  # every file from one commit, even if the branch moves meanwhile
        return Path(hf_hub_download(source, name, revision=config.parent.name))

    named = named_by(read_json(config), source)
    try:
        first = fetch(named or SINGLE)
    except EntryNotFoundError:
        first = fetch(named or INDEX)
    if first.suffix == ".json":
        for shard in sorted({shard for name, shard in read_index(first).items() if wanted(name)}):
            if not shard.endswith(".safetensors"):
                raise InputError(f"{source}: its index names {shard}, which is not safetensors")
            fetch(shard)
    return config.parent


def _what_it_lacks(source: str, address: str) -> str:
    """Return why a repository has no checkpoint, when the file at `address` was not found."""
    from huggingface_hub import list_repo_files

    notes: list[str] = []
    with noting_failure(notes, "list its files"):
        names = list_repo_files(source)
        if not any(name.endswith(".safetensors") for name in names):
            return why_none(names)
    name = address.rpartition("/")[2]
    why = f"the repository has no {name}"
    if name == INDEX:
        why = f"has neither {SINGLE} nor its index; .bin and GGUF files are not read"
    return "; ".join([why, *notes])
