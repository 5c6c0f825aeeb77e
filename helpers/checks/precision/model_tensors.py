"""A model's parameters and buffers: as it holds them, and as its own code would compute them."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from helpers.numerics.report import noting_failure
from helpers.numerics.tensors import is_inexact
from helpers.numerics.wrappers import plain_names

ADAPTED = ("base_layer", "original_module")  # where PEFT keeps the layer that it adapts


@dataclass(frozen=True, eq=False)
class Held:
    """A parameter or a buffer. `offloaded` is accelerate's store, and the tensor's key in it."""

    tensor: Shaped[Tensor, "..."]
    persistent: bool
    offloaded: tuple[Any, str] | None = None

    @property
    def has_values(self) -> bool:
        """Whether `read` gives values, and not a tensor on the meta device."""
        return not self.tensor.is_meta or self.offloaded is not None

    @property
    def is_plain(self) -> bool:
        """Whether it holds floats of 16 bits or more. torchao's and bitsandbytes' hide codes."""
        tensor = self.tensor
        hides = hasattr(tensor, "__tensor_flatten__") or getattr(tensor, "quant_state", None)
        return (is_wide_float(tensor.dtype) or tensor.is_complex()) and not hides

    @property
    def is_codes(self) -> bool:
        """Whether it looks like a quantised weight: 8-bit values, or a packed matrix."""
        if self.tensor.dtype.itemsize == 1:
            return self.tensor.dtype != torch.bool and self.tensor.numel() > 1
        return self.tensor.dtype in (torch.int16, torch.int32) and self.tensor.ndim > 1

    def read(self) -> Shaped[Tensor, "..."]:
        """Return the values that a forward pass would use."""
        if self.offloaded is None:
            return self.tensor.detach()
        store, key = self.offloaded
        return store[key].detach().to(self.tensor.dtype)  # as accelerate does before each call


class Unwrapped:
    """A model under the names that it had before it was compiled, parallelised or adapted.

    Attributes:
        pretrained: The outermost transformers model in it, or None unless there is exactly one.
            Names start from there.
        modules: Each module by name, except those outside `pretrained`.
        tensors: Each parameter and buffer by name. One that is tied appears under each name.
    """

    def __init__(self, model: nn.Module) -> None:
        by_path = dict(model.named_modules(remove_duplicate=False))
        root, self.pretrained = _transformers_model(model)
        self.modules: dict[str, nn.Module] = {}
        self.tensors: dict[str, Held] = {}
        plain = plain_names(model)
        for path, module in by_path.items():
            name = _inside(plain[root], plain[path])
            name = ".".join(part for part in name.split(".") if part not in ADAPTED)
            if not root or f"{path}.".startswith(f"{root}."):
                self.modules[name] = module
            for own, tensor in (module._parameters | module._buffers).items():
                if tensor is None:
                    continue
                key = _joined(name, own)
                if key in self.tensors:  # a wrapper's own tensor has the name of one in the model
                    key = f"(wrapper).{_joined(plain[path], own)}"
                offloaded = None
                if tensor.is_meta:
                    offloaded = next(_offload_stores(by_path, _joined(path, own)), None)
                persistent = own not in module._non_persistent_buffers_set
                self.tensors[key] = Held(tensor, persistent, offloaded)

    def non_persistent(self) -> dict[str, Shaped[Tensor, "..."]]:
        """Return the buffers that no checkpoint holds."""
        return {name: held.tensor for name, held in self.tensors.items() if not held.persistent}


def is_wide_float(dtype: torch.dtype) -> bool:
    """Return whether it is a float of 16 bits or more, which needs no scale."""
    return dtype.is_floating_point and dtype.itemsize > 1


def computed_buffers(model: Any, notes: list[str]) -> dict[str, Shaped[Tensor, "..."]]:
    """Return the non-persistent buffers that loading with the model's present dtype would give.

    As in `from_pretrained`, a twin is built on the meta device, so no weight is allocated, and
    the model's initialiser fills its buffers. One that it does not fill stays on the meta device,
    and `notes` then gets any error that the initialiser raised.
    """
    from transformers.initialization import meta_device_safe_creation_ops
    from transformers.modeling_utils import local_torch_dtype

    from helpers.checkpoints.loader import quiet

    dtype = model.dtype if is_wide_float(model.dtype) else torch.get_default_dtype()
    failures: list[str] = []
    with quiet(), torch.random.fork_rng([]), torch.no_grad():
        with torch.device("meta"), meta_device_safe_creation_ops(), local_torch_dtype(dtype):
            twin = type(model)(copy.deepcopy(model.config))
        blanks = {n: t for n, t in Unwrapped(twin).non_persistent().items() if is_inexact(t.dtype)}
        for name, blank in blanks.items():
            if blank.is_meta:
                path, _, own = name.rpartition(".")
                unset = torch.full_like(blank, torch.nan, device="cpu")
                twin.get_submodule(path)._buffers[own] = unset
        with torch.device("cpu"):
            _initialise(twin, twin, failures)
    buffers = {name: twin.get_buffer(name) for name in blanks}
    unfilled = {n: blanks[n] for n, t in buffers.items() if t.is_meta or t.isnan().any()}
    if unfilled:
        notes += failures
    return buffers | unfilled


def _initialise(module: nn.Module, owner: Any, failures: list[str]) -> None:
    """Run the initialiser wherever it could reach a buffer, from the leaves up."""
    owner = module if hasattr(module, "_init_weights") else owner
    if any(not buffer.is_meta for buffer in module.buffers()):
        for child in module.children():
            _initialise(child, owner, failures)
        with noting_failure(failures, "run the model's initialiser"):
            owner._init_weights(module)


def _transformers_model(model: nn.Module) -> tuple[str, Any]:
    """Return the path and the module of the one outermost transformers model, or "" and None."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        inside = any(not outer or path.startswith(f"{outer}.") for outer in found)
        if not inside and any(c.__name__ == "PreTrainedModel" for c in type(module).__mro__):
            found[path] = module
    return found.popitem() if len(found) == 1 else ("", None)


def _offload_stores(modules: dict[str, nn.Module], name: str) -> Iterator[tuple[Any, str]]:
    """Yield where the hooks of the tensor's module, or of one around it, have put its values."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        hook = getattr(modules[".".join(parts[:depth])], "_hf_hook", None)
        for one in getattr(hook, "hooks", [hook]):
            if (store := getattr(one, "weights_map", None)) is not None:
                yield store, ".".join(parts[depth:])


def _inside(root: str, name: str) -> str:
    """Return a module's name as `root` has it. A name outside `root` stays as it is."""
    return "" if name == root else name.removeprefix(f"{root}.")


def _joined(module: str, own: str) -> str:
    return f"{module}.{own}" if module else own
