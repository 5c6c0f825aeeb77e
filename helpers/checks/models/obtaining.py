"""Get the model that is to be checked, and the code with which a script gets it again."""

import os
import pprint
import textwrap
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from helpers.checks.models.configurations import config_of, is_architecture
from helpers.checks.models.patches import patches_in
from helpers.checks.models.routes import attention_of
from helpers.checks.models.tiny import tiny_model
from helpers.checks.models.untouched import quiet
from helpers.runtime.errors import InputError
from helpers.runtime.text import in_short, some_of

Source = nn.Module | PreTrainedConfig | str | os.PathLike[str]
Device = torch.device | str
HUB_IDS_TOO = ("gpt2", "openai-gpt", "ctrl")


class Obtained(NamedTuple):
    """The model to check.

    Attributes:
        model: What is called.
        inner: The transformers model inside it.
        build: The first lines of a script. They set `model`, or fail if that cannot be done.
        left_out: What the source has, and this model has not.
    """

    model: nn.Module
    inner: Any
    build: str
    left_out: tuple[str, ...] = ()


def obtain(
    source: Source, tiny: bool, seed: int, dtype: torch.dtype | None, device: Device | None
) -> Obtained:
    if not isinstance(source, nn.Module | PreTrainedConfig | str | os.PathLike):
        raise InputError(f"expected a model, a folder or a hub id, not {type(source).__name__}")
    if isinstance(source, nn.Module) and not tiny:
        if device is not None:
            raise InputError("device is for a model that is loaded or shrunk; move yours yourself")
        inner = _usable(_inside(source))
        # Nothing tells whether its weights, hooks and code are those that a new load would give.
        return Obtained(source, inner, _ask_for_model(f"the {type(source).__name__} in memory"))
    place, dtype = _available(device or "cpu"), dtype or torch.float32
    if isinstance(source, nn.Module):
        return _shrunk_like(_inside(source), seed, dtype, place)
    if tiny:
        return _shrunk(source, seed, dtype, place)
    if isinstance(source, PreTrainedConfig):
        raise InputError("a configuration has no weights: pass tiny=True, or a model")
    model = _usable(_load(source, dtype).to(place))
    return Obtained(model, model, _build(model, _load_code(model)), _remote_code(model.config))


def _shrunk_like(yours: Any, seed: int, dtype: torch.dtype, device: torch.device) -> Obtained:
    small = _shrunk(yours.config, seed, dtype, device)
    in_transformers = type(yours).__module__.startswith("transformers.")
    if not (in_transformers or type(yours) is type(small.model)):
        raise InputError(
            f"tiny=True would check {type(small.model).__name__} in place of your "
            f"{type(yours).__name__}; build yours from tiny_model(config).config instead"
        )
    return small._replace(left_out=("your own model's weights, hooks, patches and adapters",))


def _shrunk(source: Any, seed: int, dtype: torch.dtype, device: torch.device) -> Obtained:
    config = config_of(source)
    model = _usable(tiny_model(config, seed, dtype).to(device))
    options = f"seed={seed}" + f", dtype={dtype}" * (dtype != torch.float32)
    lines = ["from helpers import tiny_model"]
    if isinstance(source, PreTrainedConfig):
        lines += [*_config_code(source), f"model = tiny_model(config, {options})"]
    else:
        lines += [f"model = tiny_model({os.fspath(source)!r}, {options})"]
    return Obtained(model, model, _build(model, lines), _remote_code(config))


def _remote_code(config: PreTrainedConfig) -> tuple[str, ...]:
    own = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    return (f"the checkpoint's own code ({own}), for which transformers' stood in",) if own else ()


def _available(device: Device) -> torch.device:
    try:
        return torch.zeros(1, device=device).clone().device
    except Exception as error:
        raise InputError(f"the device {device} cannot be used: {in_short(error)}") from error


def _load(name: str | os.PathLike[str], dtype: torch.dtype) -> Any:
    """A checkpoint's own code is never run, and one that lacks weights is refused."""
    options = {"dtype": dtype, "trust_remote_code": False, "output_loading_info": True}
    if is_architecture(os.fspath(name)) and name not in HUB_IDS_TOO:
        raise InputError(f"{name}: is an architecture, with no weights; use --tiny, or tiny=True")
    options["config"] = config_of(name)
    try:
        with quiet():
            loaded: Any = AutoModelForCausalLM.from_pretrained(os.fspath(name), **options)
    except Exception as error:
        hint = "(with --tiny, or tiny=True, only its configuration is read)"
        raise InputError(f"{name}: no model was loaded: {in_short(error)} {hint}") from error
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name}: as a causal language model, it lacks {some_of(missing)}")
    return model


def _inside(model: nn.Module) -> Any:
    inner = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    if inner is None:
        why = "is no transformers model; check_decode and diagnose take any function"
        raise InputError(f"{type(model).__name__} {why}")
    return inner


def _usable(inner: Any) -> Any:
    if inner.config.is_encoder_decoder:
        raise InputError(f"{type(inner).__name__} has an encoder, so it is no causal model")
    if not inner.can_generate():
        why = "has no head for the next token; load it with AutoModelForCausalLM"
        raise InputError(f"{type(inner).__name__} {why}")
    if any(weight.is_meta for weight in inner.parameters()) and not hasattr(inner, "hf_device_map"):
        raise InputError("its weights are on the meta device, so they have no values")
    return inner


def _load_code(model: Any) -> list[str]:
    options = f"dtype={model.dtype}, attn_implementation={attention_of(model)!r}"
    return [
        "from transformers import AutoModelForCausalLM",
        "model = AutoModelForCausalLM.from_pretrained(",
        f"    {model.name_or_path!r}, trust_remote_code=False,",
        f"    {options},",
        ")",
    ]


def _build(model: Any, lines: list[str]) -> str:
    """Return code that runs `lines` to make `model`, if a new process would get the same one."""
    if patches := patches_in(model):
        return _ask_for_model(f"a {type(model).__name__} with patches to {some_of(patches)}")
    moved = f".to({str(model.device)!r})" * (model.device.type != "cpu")
    return 'if "model" not in globals():\n' + textwrap.indent("\n".join(lines) + moved, "    ")


def _ask_for_model(what: str) -> str:
    message = f"set `model` first: this script cannot rebuild what was checked, {what}"
    return f'assert "model" in globals(), (\n    {message!r}\n)'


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
