"""Fetch the part of a hub checkpoint that holds some tensors. Only data is fetched, never code."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from helpers.checkpoints.files import read_json
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.weight_files import INDEX, SINGLE, named_by, read_index, why_none
from helpers.runtime.errors import InputError


def open_checkpoint(
    source: str, wanted: Callable[[str], object], revision: str | None = None
) -> Checkpoint:
    """A local checkpoint, or a hub id's config and the shards with a `wanted` tensor name."""
    if Path(source).expanduser().exists():
        return Checkpoint(source)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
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
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"{source}: no such folder, and the hub did not give it: {cause}"
        ) from error
    return Checkpoint(folder)


def _fetch(source: str, wanted: Callable[[str], object], revision: str | None) -> Path:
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
    from huggingface_hub import list_repo_files

    with suppress(Exception):  # the list of files only sharpens the message
        names = list_repo_files(source)
        if not any(name.endswith(".safetensors") for name in names):
            return why_none(names)
    name = address.rpartition("/")[2]
    if name == INDEX:
        return f"has neither {SINGLE} nor its index; .bin and GGUF files are not read"
    return f"the repository has no {name}"
