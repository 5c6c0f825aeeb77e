"""The tensors that a model holds, under the names that they had before it was wrapped."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from helpers.numerics.wrappers import plain_names

ADAPTED = ("base_layer", "original_module")  # where PEFT keeps the layer that it adapts


@dataclass(frozen=True, eq=False)
class Held:
    """A parameter or a buffer. `offloaded` is accelerate's store, and the tensor's key in it."""

    tensor: Tensor
    persistent: bool
    offloaded: tuple[Any, str] | None = None

    @property
    def has_values(self) -> bool:
        return not self.tensor.is_meta or self.offloaded is not None

    def read(self) -> Tensor:
        if self.offloaded is None:
            return self.tensor.detach()
        store, key = self.offloaded
        return store[key].detach().to(self.tensor.dtype)  # as accelerate does before each call


def library_model(model: nn.Module) -> Any:
    """The outermost transformers model in `model`, or None unless there is exactly one."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        inside = any(not outer or name.startswith(f"{outer}.") for outer in found)
        if not inside and any(c.__name__ == "PreTrainedModel" for c in type(module).__mro__):
            found[name] = module
    return next(iter(found.values())) if len(found) == 1 else None


def held_by(model: nn.Module) -> dict[str, Held]:
    """Every parameter and buffer. One that is tied appears under each of its names."""
    plain, modules = plain_names(model), dict(model.named_modules(remove_duplicate=False))
    inner = library_model(model)
    root = next((plain[path] for path, module in modules.items() if module is inner), "")
    found: dict[str, Held] = {}
    for path, module in modules.items():
        for own, tensor in (module._parameters | module._buffers).items():
            if tensor is None:
                continue
            full = f"{plain[path]}.{own}".lstrip(".")
            name = ".".join(p for p in full.removeprefix(f"{root}.").split(".") if p not in ADAPTED)
            stores = _stores(modules, f"{path}.{own}".lstrip(".")) if tensor.is_meta else iter(())
            persistent = own not in module._non_persistent_buffers_set
            if name in found:  # a wrapper's own tensor has the name of one inside the model
                name = f"(wrapper).{full}"
            found[name] = Held(tensor, persistent, next(stores, None))
    return found


def _stores(modules: dict[str, nn.Module], name: str) -> Iterator[tuple[Any, str]]:
    """Where the hooks of the tensor's module, or of one around it, have put its values."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        hook = getattr(modules[".".join(parts[:depth])], "_hf_hook", None)
        for one in getattr(hook, "hooks", [hook]):
            if (store := getattr(one, "weights_map", None)) is not None:
                yield store, ".".join(parts[depth:])
