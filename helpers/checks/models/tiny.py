"""A tiny, seeded model of any architecture that transformers has."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from helpers.checks.models.configurations import config_of
from helpers.checks.models.untouched import quiet
from helpers.checks.models.widths import small_settings
from helpers.runtime.errors import InputError
from helpers.runtime.text import in_short

MOST_WEIGHTS = 100_000_000
SPREAD = 0.15  # about 1 / sqrt(width). At the usual 0.02, attention is too even to show a fault.
NOISE = 0.1


def tiny_model(
    source: str | os.PathLike[str] | PreTrainedConfig,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    **changes: Any,
) -> Any:
    """A model 64 wide, with one layer of each kind and windows of 8, on the CPU.

    Args:
        source: An architecture's name such as "gemma2", a configuration, a folder or a hub id.
            No weights are read.
        changes: Settings to give the small configuration, such as `n_groups=4`. In a model of
            several media, they reach its text part too.
    """
    config = config_of(source)
    text = config.get_text_config(decoder=True)
    failure = None
    for one in [config] + [text] * (type(text) is not type(config)):
        try:
            with quiet():
                settings = _changed(small_settings(one.to_dict()), changes)
                return _seeded(type(one)(**settings), seed, dtype)
        except Exception as error:  # a model of several media may still have its text part built
            failure = error
    raise InputError(f"no tiny {config.model_type} can be built: {in_short(failure)}") from failure


def _changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if text := settings.get("text_config"):
        settings["text_config"] = text | {k: v for k, v in changes.items() if k in text}
    return settings | changes


def _seeded(config: PreTrainedConfig, seed: int, dtype: torch.dtype) -> nn.Module:
    def build() -> Any:
        options = {"dtype": dtype, "trust_remote_code": False}
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)

    with torch.random.fork_rng([]), torch.no_grad():
        with torch.device("meta"):
            count = sum(weight.numel() for weight in build().parameters())
        if count > MOST_WEIGHTS:
            raise ValueError(f"it would still have {count:,} weights")
        torch.default_generator.manual_seed(seed)
        with torch.device("cpu"), _empty_is_nan():
            model = build()
            for weight in model.parameters():
                _enliven(weight)
    return model.eval()


def _enliven(weight: nn.Parameter) -> None:
    """A gate or a bias that starts at zero would switch off the code behind it."""
    if not (weight.is_floating_point() and weight.numel()):
        return
    spread = float(weight.nan_to_num_(0.0).std(correction=0))
    if spread and not weight.requires_grad:  # a fixed table, such as RoFormer's angles
        return
    if not spread:
        weight.add_(NOISE * torch.randn_like(weight))
    elif weight.ndim > 1 and abs(weight.mean()) < spread and not SPREAD / 2 < spread < 4 * SPREAD:
        weight.normal_(std=SPREAD)


@contextmanager
def _empty_is_nan() -> Iterator[None]:
    """Some architectures leave a weight as torch.empty made it, which no seed would repeat."""
    was = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was, warn_only=warn_only)
