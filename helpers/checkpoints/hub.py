"""Fetch the part of a hub checkpoint that holds some tensors. Only data is fetched, never code."""

import re
from collections.abc import Callable
from pathlib import Path

from helpers.checkpoints.reader import INDEX, SINGLE, Checkpoint, read_index
from helpers.errors import InputError


def open_checkpoint(source: str, wanted: Callable[[str], object]) -> Checkpoint:
    """A local checkpoint, or a hub id's config and the shards with a `wanted` tensor name."""
    if Path(source).expanduser().exists():
        return Checkpoint(source)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise InputError(f"{source}: no such folder, and it is not a hub id")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

    try:
        folder = Path(hf_hub_download(source, "config.json")).parent
        revision = folder.name  # every file from one commit, even if the branch moves meanwhile
        try:
            weight_map = read_index(Path(hf_hub_download(source, INDEX, revision=revision)))
            shards = {shard for name, shard in weight_map.items() if wanted(name)}
        except EntryNotFoundError:
            shards = {SINGLE}
        for shard in sorted(shards):
            if not shard.endswith(".safetensors"):
                raise InputError(f"{source}: its index names {shard}, which is not safetensors")
            hf_hub_download(source, shard, revision=revision)
    except InputError:
        raise
    except GatedRepoError as error:
        raise InputError(
            f"{source}: the repository is gated; ask for access on its page, then `hf auth login`"
        ) from error
    except Exception as error:  # the hub client's errors, its own and httpx's, share no base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"{source}: no such folder, and the hub did not give it: {cause}"
        ) from error
    return Checkpoint(folder)
