"""Which of a folder's files hold its weights, in the order that `from_pretrained` tries them."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from helpers.checkpoints.files import GGUF, PICKLE, read_json
from helpers.runtime.errors import InputError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER = "adapter_model.safetensors"
ANY_INDEX = re.compile(r".*\.safetensors\.index(\.\w+)?\.json")  # a variant's name comes last
OTHER_KINDS = {
    ".gguf": GGUF,
    **dict.fromkeys([".bin", ".pt", ".pth", ".ckpt"], PICKLE),
    **dict.fromkeys([".h5", ".msgpack", ".onnx"], "another framework's file, not safetensors"),
}


def choose(folder: Path, config: Mapping[str, Any]) -> list[str]:
    """An index, or else safetensors files, by their paths inside the folder."""
    if named := named_by(config, str(folder)):
        return [named]
    names = weight_files(folder)
    usual = [name for name in (SINGLE, INDEX) if name in names]
    if usual:
        return [next((name for name in usual if (folder / name).is_file()), usual[0])]
    indexes = [name for name in names if ANY_INDEX.fullmatch(name)]
    loose = [name for name in names if name.endswith(".safetensors")]
    if loose and (pickled := next((name for name in PICKLED if (folder / name).is_file()), None)):
        raise InputError(
            f"{folder}: from_pretrained would read {pickled}, {PICKLE}, "
            f"or name {loose[0]} to read that instead"
        )
    if len(indexes) == 1:
        return indexes
    if loose:
        return [name for name in loose if name != ADAPTER] or loose
    hint = "; name one of the folders in snapshots/" if (folder / "snapshots").is_dir() else ""
    raise InputError(f"{folder}: {why_none(names)}{hint}")


def named_by(config: Mapping[str, Any], where: str) -> str | None:
    """The file that the config names, which outranks every other."""
    name = config.get("transformers_weights")
    if name is None:
        return None
    said = f"{where}: config.json's transformers_weights is {name!r}"
    if not isinstance(name, str) or _leads_out(name):
        raise InputError(f"{said}, which is no file inside the folder")
    if not name.endswith((".safetensors", ".safetensors.index.json")):
        raise InputError(f"{said}, {OTHER_KINDS.get(Path(name).suffix, 'not safetensors')}")
    return str(PurePosixPath(name))


def weight_files(folder: Path) -> list[str]:
    """Every file that may hold or list weights. Hidden files, such as macOS's, do not count."""
    return sorted(filter(_is_weight_file, os.listdir(folder)))


def why_none(names: Collection[str]) -> str:
    """Why files of these names are no checkpoint that can be read."""
    for name in sorted(filter(_is_weight_file, names)):
        if kind := OTHER_KINDS.get(Path(name).suffix.lower()):
            return f"holds no safetensors file; {name} is {kind}"
    return "holds no safetensors file"


def read_index(path: Path) -> dict[str, str]:
    """The file name of each tensor. No name may lead out of the index's folder."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(s) is str for s in weight_map.values()):
        raise InputError(f"{path}: malformed index: it needs a weight_map of file names")
    for shard in set(weight_map.values()):
        if _leads_out(shard):
            raise InputError(f"{path}: malformed index: {shard!r} is outside its folder")
        if kind := OTHER_KINDS.get(Path(shard).suffix):
            raise InputError(f"{path}: lists {shard}, which is {kind}")
    return weight_map


def _is_weight_file(name: str) -> bool:
    if name.startswith((".", "training_args", "optimizer", "scheduler", "rng_state", "scaler")):
        return False
    return name.lower().endswith((".safetensors", *OTHER_KINDS)) or bool(ANY_INDEX.fullmatch(name))


def _leads_out(name: str) -> bool:
    return name.startswith("/") or ".." in PurePosixPath(name).parts or "\0" in name
