"""A Mamba-2 language model in float64, with the module names of mamba-ssm's."""

from collections.abc import Mapping
from typing import Any

from jaxtyping import Float64, Int
from torch import Tensor, nn

from helpers.systems.mamba2.layer_oracle import Mamba2Reference


class Mamba2LMReference(nn.Module):
    """Built from weights under mamba-ssm's names. `mixer` holds `Mamba2Reference`'s arguments."""

    def __init__(self, weights: Mapping[str, Tensor], **mixer: Any) -> None:
        super().__init__()
        vocab, width = weights["lm_head.weight"].shape
        layers = [
            nn.ModuleDict(
                {"norm": nn.RMSNorm(width, 1e-5), "mixer": Mamba2Reference(width, **mixer)}
            )
            for name in weights
            if name.endswith("A_log")
        ]
        self.backbone: Any = nn.Module()
        self.backbone.embedding = nn.Embedding(vocab, width)
        self.backbone.layers = nn.ModuleList(layers)
        self.backbone.norm_f = nn.RMSNorm(width, 1e-5)
        self.lm_head = nn.Linear(width, vocab, bias=False)
        self.double().to(weights["lm_head.weight"].device).load_state_dict(weights)

    def forward(self, ids: Int[Tensor, "batch length"]) -> Float64[Tensor, "batch length vocab"]:
        h = self.backbone.embedding(ids)
        for layer in self.backbone.layers:
            h = h + layer.mixer(layer.norm(h))
        return self.lm_head(self.backbone.norm_f(h))
