"""A Mamba-2 language model's sizes, and its tensors' shapes and names in Megatron and mamba-ssm."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from helpers.runtime.errors import InputError

RENAMED = {
    "embedding.word_embeddings.weight": "backbone.embedding.weight",
    "backbone.embeddings.weight": "backbone.embedding.weight",
    "decoder.final_norm.weight": "backbone.norm_f.weight",
    "output_layer.weight": "lm_head.weight",
}
LAYER = re.compile(r"decoder\.layers\.(0|[1-9][0-9]*)\.(.+)")
FUSED_NORM = {"mixer.in_proj.layer_norm_weight": "norm.weight"}  # from Megatron Core 0.8 on


@dataclass(frozen=True)
class Geometry:
    """The defaults are those of nvidia/mamba2-8b-3t-4k."""

    layers: int = 56
    d_model: int = 4096
    vocab_size: int = 256000
    d_state: int = 128
    d_conv: int = 4
    expand: int = 2
    headdim: int = 64
    ngroups: int = 8
    chunk_size: int = 128

    @property
    def inner(self) -> int:
        return self.expand * self.d_model

    @property
    def heads(self) -> int:
        return self.inner // self.headdim

    @property
    def padded_vocab(self) -> int:
        return -(-self.vocab_size // 128) * 128

    def mixer(self) -> dict[str, Any]:
        """Return the arguments of one mixer, after `d_model`."""
        names = "d_state", "d_conv", "expand", "headdim", "ngroups"
        return {name: getattr(self, name) for name in names}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return every tensor's shape, under mamba-ssm's name for it."""
        channels = sum(self.sections("conv1d.bias")[1])
        layer = {
            "norm.weight": (self.d_model,),
            **dict.fromkeys(["mixer.dt_bias", "mixer.A_log", "mixer.D"], (self.heads,)),
            "mixer.in_proj.weight": (self.inner + channels + self.heads, self.d_model),
            "mixer.conv1d.weight": (channels, 1, self.d_conv),
            "mixer.conv1d.bias": (channels,),
            "mixer.norm.weight": (self.inner,),
            "mixer.out_proj.weight": (self.d_model, self.inner),
        }
        return {
            "backbone.embedding.weight": (self.padded_vocab, self.d_model),
            **{f"backbone.layers.{n}.{k}": s for n in range(self.layers) for k, s in layer.items()},
            "backbone.norm_f.weight": (self.d_model,),
            "lm_head.weight": (self.padded_vocab, self.d_model),
        }

    def sections(self, name: str) -> tuple[int, list[int]]:
        """Return the axis along which tensor parallelism shards a tensor, and its sections' sizes.

        Each rank holds a slice of every section. With no sections, each holds the whole tensor.
        """
        xbc = [self.inner, self.ngroups * self.d_state, self.ngroups * self.d_state]
        by_ending = {
            ("in_proj.weight",): (0, [self.inner, *xbc, self.heads]),
            ("conv1d.weight", "conv1d.bias"): (0, xbc),
            ("dt_bias", "A_log", ".D"): (0, [self.heads]),
            ("mixer.norm.weight",): (0, [self.inner]),
            ("out_proj.weight",): (1, [self.inner]),
            ("embedding.weight", "lm_head.weight"): (0, [self.padded_vocab]),
        }
        return next((found for ends, found in by_ending.items() if name.endswith(ends)), (0, []))


MAMBA2_8B = Geometry()


def mapped_name(key: str) -> str:
    """Return mamba-ssm's name for one of Megatron's. A name that is already mapped is kept."""
    if match := LAYER.fullmatch(key):
        return f"backbone.layers.{match[1]}.{FUSED_NORM.get(match[2], match[2])}"
    return RENAMED.get(key, key)


def mapped_state(saved: Any, geometry: Geometry, ranks: int, where: str) -> dict[str, Tensor]:
    """Return one rank's tensors under mamba-ssm's names, each once and of the right shape."""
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
