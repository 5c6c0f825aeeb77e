"""See through the wrappers around a model, and into the parts that hooks would change."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn

# Where torch.compile, FSDP and activation checkpointing keep the module that they wrap.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def plain_names(model: nn.Module) -> dict[str, str]:
    """Each module's name without the wrappers, by its full name. A wrapper shares its module's."""
    names, modules = {"": ""}, dict(model.named_modules(remove_duplicate=False))
    for name in list(modules)[1:]:
        parent, _, own = name.rpartition(".")
        wrapped = own in WRAPPED or (own == "module" and isinstance(modules[parent], PARALLEL))
        names[name] = names[parent] if wrapped else f"{names[parent]}.{own}".lstrip(".")
    return names


def watchable(model: nn.Module, opened: bool) -> dict[str, nn.Module]:
    """The submodules that can take hooks and still run as they would without, by plain name."""
    names, hidden = plain_names(model), set()
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            hidden |= set(module.modules())
        elif not opened and is_sealed(module):
            hooks_run_inside = module._compiled_call_impl or _has_fast_path(module)
            hidden |= set(module.modules()) - (set() if hooks_run_inside else {module})
    found = {"": model}
    for name, module in model.named_modules():
        if module not in hidden:
            found.setdefault(names[name], module)
    return {name: module for name, module in found.items() if name}


def is_sealed(module: nn.Module) -> bool:
    """Hooks inside it would be ignored, or would make it run other code."""
    if module._compiled_call_impl is not None or _has_fast_path(module):
        return True
    if isinstance(module, nn.DataParallel):
        return len(module.device_ids) > 1
    inner = getattr(module, "_orig_mod", module)
    return bool(inner._modules) and (inner is not module or _uncompiled(module) is not None)


@contextmanager
def opened(model: nn.Module) -> Iterator[None]:
    """Run the sealed parts eagerly and on one device, so that their submodules can be watched."""
    with ExitStack() as undo:
        for module in filter(is_sealed, list(model.modules())):
            undo.enter_context(_setting(module, "_compiled_call_impl", None))
            if isinstance(module, nn.DataParallel):
                undo.enter_context(_setting(module, "device_ids", module.device_ids[:1]))
            elif (inner := module._modules.get("_orig_mod")) is not None:
                undo.enter_context(_setting(module, "forward", inner.__call__))
            elif forward := _uncompiled(module):
                undo.enter_context(_setting(module, "forward", forward))
        yield


def _has_fast_path(module: nn.Module) -> bool:
    """PyTorch runs this layer as one fused operator, unless any part of it has a hook."""
    return isinstance(module, nn.TransformerEncoderLayer) and not module.training


def _uncompiled(module: nn.Module) -> Any:
    forward = module.forward
    inner = getattr(forward, "_torchdynamo_orig_callable", None)
    return MethodType(inner, module) if inner and isinstance(forward, MethodType) else inner


@contextmanager
def _setting(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
