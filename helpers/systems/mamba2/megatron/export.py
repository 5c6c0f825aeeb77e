"""Save a loaded model as safetensors, so that nobody need unpickle it again."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file

from helpers.checkpoints.reader import INDEX
from helpers.runtime.errors import InputError
from helpers.runtime.files import atomic_folder
from helpers.systems.mamba2.megatron.loader import Loaded


def export(loaded: Loaded, folder: str | os.PathLike[str], shard_size: str = "2GB") -> None:
    """Write weights, mamba-ssm's `config.json` and `receipt.json` to a new or empty folder."""
    folder = Path(folder).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already holds something; export to a new folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    weights = loaded.model.state_dict()
    split = split_torch_state_dict_into_shards(weights, max_shard_size=shard_size)
    documents = {"config.json": asdict(loaded.model.config), "receipt.json": asdict(loaded.receipt)}
    if split.is_sharded:
        documents[INDEX] = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    with atomic_folder(folder) as draft:
        for shard, names in split.filename_to_tensors.items():
            save_file(
                {name: weights[name].cpu() for name in names}, draft / shard, {"format": "pt"}
            )
        for name, document in documents.items():
            (draft / name).write_text(json.dumps(document, indent=2) + "\n")
