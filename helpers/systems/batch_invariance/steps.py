"""A seeded Llama, and its prefill and decode steps as CUDA graphs that hold only its kernels."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache, DynamicLayer, LlamaConfig

from helpers.performance.timing import graphed

LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA_TOY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
LOGIT_STD = 4  # so that a few tokens have most of the probability, as after training


def seeded_llama(sizes: dict[str, int], device: str, dtype: torch.dtype, seed: int = 0) -> Any:
    """Return transformers' Llama with random weights and no EOS token."""
    config = LlamaConfig.from_dict(sizes | {"eos_token_id": None, "max_position_embeddings": 4096})
    torch.manual_seed(seed)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
    torch.nn.init.normal_(model.lm_head.weight, std=LOGIT_STD / config.hidden_size**0.5)
    return model.eval()


class _FullLayer(DynamicLayer):
    """One layer's cache with its last place free. transformers' own would copy all of it."""

    def __init__(self, keys: Float[Tensor, "batch heads tokens dim"], values: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = self.keys, self.values
        assert keys is not None and values is not None
        keys[:, :, -1:], values[:, :, -1:] = key_states, value_states
        return keys, values

    def get_seq_length(self) -> int:
        return super().get_seq_length() - 1


def decode_step(model: Any, batch: int, context: int) -> Callable[[], Tensor]:
    """Return the decode step for the last of `context` tokens, over a random KV cache."""
    config, ids = model.config, _ids(model, batch, 1)
    shape = 2, batch, config.num_key_value_heads, context, config.head_dim
    options = {"device": model.device, "dtype": model.dtype}
    cache = Cache(layers=[_FullLayer(*torch.randn(shape, **options)) for _ in model.model.layers])
    return lambda: model(ids, past_key_values=cache).logits


def prefill_step(model: Any, tokens: int) -> Callable[[], Tensor]:
    """Return one request's prefill, with logits for every token, as a trainer needs them."""
    ids = _ids(model, 1, tokens)
    return lambda: model(ids, use_cache=True).logits


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Return the step as a CUDA graph with no mask, so that PyTorch takes its fastest SDPA.

    During a capture transformers would build one, though these steps have nothing to hide.
    """
    with torch.no_grad(), patch("transformers.masking_utils.is_tracing", return_value=False):
        return graphed(step)


def _ids(model: Any, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, device=model.device)
