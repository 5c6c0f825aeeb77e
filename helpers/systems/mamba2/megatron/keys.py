"""Megatron's tensor names, mapped strictly to mamba-ssm's."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from helpers.runtime.errors import InputError
from helpers.systems.mamba2.megatron.geometry import Geometry

RENAMED = {
    "embedding.word_embeddings.weight": "backbone.embedding.weight",
    "backbone.embeddings.weight": "backbone.embedding.weight",
    "decoder.final_norm.weight": "backbone.norm_f.weight",
    "output_layer.weight": "lm_head.weight",
}
LAYER = re.compile(r"decoder\.layers\.(0|[1-9][0-9]*)\.(.+)")
FUSED_NORM = {"mixer.in_proj.layer_norm_weight": "norm.weight"}  # from Megatron Core 0.8 on


def mapped_name(key: str) -> str:
    """Whole names and whole layer numbers are matched. A name already mapped is left alone."""
    if match := LAYER.fullmatch(key):
        return f"backbone.layers.{match[1]}.{FUSED_NORM.get(match[2], match[2])}"
    return RENAMED.get(key, key)


def mapped_state(saved: Any, geometry: Geometry, ranks: int, where: str) -> dict[str, Tensor]:
    """One rank's tensors under their new names: each exactly once, and of the right shape."""
    state = saved.get("model", saved) if isinstance(saved, Mapping) else None
    if not isinstance(state, Mapping):
        raise InputError(f"{where}: holds no dictionary of tensors, under `model` or otherwise")
    shapes, tensors = geometry.shapes(), {}
    sources: dict[str, object] = {}
    for key, tensor in state.items():
        if str(key).rpartition(".")[2] == "_extra_state":
            continue
        if not (isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.is_cpu):
            raise InputError(f"{where}: {key} is not a tensor, or not an ordinary one")
        if (name := mapped_name(str(key))) not in shapes:
            raise InputError(f"{where}: unknown tensor {key}")
        if name in tensors:
            raise InputError(
                f"{where}: duplicate tensor: {sources[name]} and {key} are both {name}"
            )
        expected = list(shapes[name])
        axis, sections = geometry.sections(name)
        expected[axis] //= ranks if sections else 1
        if list(tensor.shape) != expected:
            raise InputError(f"{where}: {key} has shape {list(tensor.shape)}, not {expected}")
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise InputError(f"{where}: {key} is {tensor.dtype}, not a plain float")
        tensors[name], sources[name] = tensor.detach(), key
    if missing := [name for name in shapes if name not in tensors]:
        raise InputError(f"{where}: missing {len(missing)} of its tensors, such as {missing[0]}")
    return tensors
