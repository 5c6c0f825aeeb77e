"""One Mamba-2 layer's mixer from a Nemotron-H or Mamba-2 checkpoint."""

import re
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from helpers.checkpoints.hub import open_checkpoint
from helpers.runtime.errors import InputError

REQUIRED = ("A_log", "in_proj.weight", "conv1d.weight", "norm.weight", "out_proj.weight")
OPTIONAL = ("in_proj.bias", "conv1d.bias", "out_proj.bias")
PLAIN = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Mixer(NamedTuple):
    """`Mamba2(**settings)` takes `weights` as its state. `eps` belongs to its norm."""

    settings: dict[str, Any]
    weights: dict[str, Tensor]
    eps: float


def load_mixer(source: str, layer: int = 0) -> Mixer:
    """Read `backbone.layers.N.mixer.*` from a folder or hub id, and fetch no other shard."""
    pattern = re.compile(rf"(?:backbone|model)\.layers\.{layer}\.mixer\.(.+)")
    checkpoint = open_checkpoint(source, pattern.fullmatch)
    names = {match[1]: name for name in checkpoint if (match := pattern.fullmatch(name))}
    where = f"{source}: layer {layer}"
    if "A_log" not in names:
        raise InputError(f"{where} is not a Mamba-2 layer: no backbone.layers.{layer}.mixer.A_log")
    if missing := [name for name in (*REQUIRED, "D", "dt_bias") if name not in names]:
        raise InputError(f"{where} lacks {', '.join(missing)}")
    if extra := sorted(names.keys() - {*REQUIRED, *OPTIONAL, "D", "dt_bias"}):
        raise InputError(f"{where} has {extra[0]}; only plain, unquantised mixers are read")
    weights = {short: checkpoint[name] for short, name in names.items()}
    for name, weight in weights.items():
        if weight.dtype not in PLAIN or not weight.numel() or not weight.isfinite().all():
            raise InputError(f"{where}: {name} is not a plain, finite weight ({weight.dtype})")
    config = checkpoint.config
    eps = config.get("layer_norm_epsilon", 1e-5)
    if not isinstance(eps, int | float):
        raise InputError(f"{source}: config.json's layer_norm_epsilon is not a number")
    return Mixer(_settings(where, config, weights), weights, eps)


def _settings(where: str, config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """Return the mixer's arguments from its shapes, and the number of groups from the config."""
    heads, inner = weights["A_log"].numel(), weights["norm.weight"].numel()
    d_model = len(torch.atleast_1d(weights["out_proj.weight"]))
    d_conv = torch.atleast_1d(weights["conv1d.weight"]).shape[-1]
    groups = config.get("n_groups", config.get("mamba_num_groups"))
    if type(groups) is not int or groups < 1:
        raise InputError(f"{where}: config.json is missing, or has no valid n_groups")
    implied = (weights["conv1d.weight"].numel() // d_conv - inner) // (2 * groups)
    d_state = config.get("ssm_state_size", config.get("state_size", implied))
    if type(d_state) is not int or d_state < 1 or inner % heads or heads % groups:
        raise InputError(f"{where}: {heads} heads, {groups} groups and state {d_state} do not fit")
    channels = inner + 2 * groups * d_state
    expected = {
        **dict.fromkeys(["A_log", "D", "dt_bias"], (heads,)),
        "in_proj.weight": (inner + channels + heads, d_model),
        "conv1d.weight": (channels, 1, d_conv),
        "norm.weight": (inner,),
        "out_proj.weight": (d_model, inner),
    }
    for name, weight in weights.items():
        shape = expected.get(name) or expected[name.replace("bias", "weight")][:1]
        if weight.shape != shape:
            raise InputError(f"{where}: {name} is {list(weight.shape)}; expected {list(shape)}")
    if ("in_proj.bias" in weights) != ("out_proj.bias" in weights):
        raise InputError(f"{where}: only one of in_proj and out_proj has a bias")
    return {
        "d_model": d_model,
        "d_state": d_state,
        "d_conv": d_conv,
        "expand": Fraction(inner, d_model) if inner % d_model else inner // d_model,
        "headdim": inner // heads,
        "ngroups": groups,
        "bias": "in_proj.bias" in weights,
        "conv_bias": "conv1d.bias" in weights,
    }
