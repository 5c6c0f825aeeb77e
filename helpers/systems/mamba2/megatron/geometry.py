"""A Mamba-2 language model's sizes, and the tensors that follow from them."""

from dataclasses import dataclass
from typing import Any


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
        """The arguments of one mixer, after `d_model`."""
        names = "d_state", "d_conv", "expand", "headdim", "ngroups"
        return {name: getattr(self, name) for name in names}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, under mamba-ssm's name for it."""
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
        """The axis along which tensor-parallel ranks share a tensor, and its sections' sizes.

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
