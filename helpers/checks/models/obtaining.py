"""Get the model that is to be checked, and the code with which a script gets it again."""

import os
import pprint
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from helpers.checks.models.configurations import config_of
from helpers.checks.models.routes import attention_of
from helpers.checks.models.tiny import tiny_model
from helpers.checks.models.untouched import quiet
from helpers.errors import InputError, in_short
from helpers.numerics.report import some_of

Source = nn.Module | PreTrainedConfig | str | os.PathLike[str]


class Obtained(NamedTuple):
    """What is called, the transformers model inside it, and code that sets `model`."""

    model: nn.Module
    inner: Any
    build: str


def obtain(source: Source, tiny: bool, seed: int) -> Obtained:
    if not isinstance(source, nn.Module | PreTrainedConfig | str | os.PathLike):
        raise InputError(f"expected a model, a folder or a hub id, not {type(source).__name__}")
    if tiny:
        source = _inside(source).config if isinstance(source, nn.Module) else source
        model = tiny_model(source, seed)
        if isinstance(source, PreTrainedConfig):
            lines = [*_config_code(source), f"model = tiny_model(config, seed={seed})"]
        else:
            lines = [f"model = tiny_model({os.fspath(source)!r}, seed={seed})"]
        return Obtained(model, model, "\n".join(["from helpers import tiny_model", *lines]))
    if isinstance(source, PreTrainedConfig):
        raise InputError("a configuration has no weights: pass tiny=True, or a model")
    model = source if isinstance(source, nn.Module) else load(source)
    inner = _inside(model)
    return Obtained(model, inner, _model_code(inner))


def load(name: str | os.PathLike[str], dtype: torch.dtype | str = torch.float32) -> Any:
    """A checkpoint's own code is never run, and one that lacks weights is refused."""
    options = {"dtype": dtype, "trust_remote_code": False, "output_loading_info": True}
    config_of(name)
    try:
        with quiet():
            model, loading = AutoModelForCausalLM.from_pretrained(os.fspath(name), **options)
    except Exception as error:
        hint = "The tiny option needs only its configuration"
        raise InputError(f"{name}: no model was loaded: {in_short(error)} {hint}") from error
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name}: as a causal language model, it lacks {some_of(missing)}")
    return model


def _inside(model: nn.Module) -> Any:
    inner = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    if inner is None:
        why = "is no transformers model; check_decode and diagnose take any function"
        raise InputError(f"{type(model).__name__} {why}")
    if inner.config.is_encoder_decoder:
        raise InputError(f"{type(inner).__name__} has an encoder, so it is no causal model")
    if not inner.can_generate():
        why = "has no head for the next token; load it with AutoModelForCausalLM"
        raise InputError(f"{type(inner).__name__} {why}")
    if any(weight.is_meta for weight in inner.parameters()) and not hasattr(inner, "hf_device_map"):
        raise InputError("its weights are on the meta device, so they have no values")
    return inner


def _model_code(model: Any) -> str:
    options = f"dtype={model.dtype}, attn_implementation={attention_of(model)!r}"
    lines = ["from transformers import AutoModelForCausalLM"]
    if model.name_or_path:
        make = f"from_pretrained(\n    {model.name_or_path!r}, {options}\n)"
    else:
        lines += [*_config_code(model.config), "# Other weights. To use yours, set `model` first."]
        lines += ["torch.manual_seed(0)"]
        make = f"from_config(config, {options})"
    moved = f".to({str(model.device)!r})" * (model.device.type != "cpu")
    return "\n".join([*lines, f"model = AutoModelForCausalLM.{make}{moved}"])


def _config_code(config: PreTrainedConfig) -> list[str]:
    """The settings that differ from the class's own."""
    settings = config.to_diff_dict()
    try:
        with quiet():
            usual = type(config)().to_dict()
    except Exception:
        usual = {}
    unsaid = ("model_type", "transformers_version", "architectures")
    own = {k: v for k, v in settings.items() if k not in unsaid and usual.get(k, ...) != v}
    text = pprint.pformat(own, compact=True, sort_dicts=False).replace(",\n '", ", '")
    lines = ["from math import inf"] * ("inf" in text) + ["from transformers import AutoConfig"]
    return [*lines, f"config = AutoConfig.for_model({config.model_type!r}, **{text})"]
