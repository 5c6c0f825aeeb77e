"""SpecForge's three attention backends, each called as its own trainer calls it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

CLASSES = {
    "SpecForge sdpa": "LlamaAttention",
    "SpecForge flash": "LlamaFlashAttention",
    "SpecForge flex": "LlamaFlexAttention",
}


def peer(
    name: str, config: Any, layer: nn.Module
) -> Callable[[Sequence[Tensor], Tensor], list[Tensor]]:
    """Return `unroll(inputs, mask)` for one of `CLASSES`, on the same weights as `layer`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns about optional packages
        from specforge.modeling.draft import llama3_eagle

    weight = next(layer.parameters())
    with weight.device:
        module = getattr(llama3_eagle, CLASSES[name])(config).to(weight.dtype)
    for child, projection in layer.named_children():
        setattr(module, child, projection)

    def unroll(inputs: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
        positions = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
        if name.endswith("sdpa"):
            mask = llama3_eagle.prepare_decoder_attention_mask(mask, mask.shape, inputs[0], 0)
        flex = name.endswith("flex")
        cache: Any = {"past_key_values": DynamicCache()} if flex else {"cache_hidden": [[], []]}
        return [module(x, attention_mask=mask, position_ids=positions, **cache) for x in inputs]

    return unroll
