"""The buffers that no checkpoint holds, as a transformers model's own code makes them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers.initialization import meta_device_safe_creation_ops

from helpers.checks.models.untouched import quiet
from helpers.checks.precision.held import held_by


def computed_buffers(model: Any) -> dict[str, Tensor]:
    """The non-persistent buffers that loading with the model's present dtype would give.

    As in `from_pretrained`, a twin is built on the meta device, so no weight is allocated, and
    the model's initialiser fills its buffers. One that cannot be filled stays on the meta device.
    """
    with quiet(), torch.random.fork_rng([]), torch.no_grad():
        with torch.device("meta"), meta_device_safe_creation_ops(), _default_dtype(model.dtype):
            twin = type(model)(copy.deepcopy(model.config))
        blanks = {
            name: one.tensor
            for name, one in held_by(twin).items()
            if not one.persistent and (one.tensor.is_floating_point() or one.tensor.is_complex())
        }
        for name, blank in blanks.items():
            if blank.is_meta:
                path, _, own = name.rpartition(".")
                unset = torch.full_like(blank, torch.nan, device="cpu")
                twin.get_submodule(path)._buffers[own] = unset
        with torch.device("cpu"):
            _initialise(twin, twin)
    made = {name: twin.get_buffer(name) for name in blanks}
    return {n: blanks[n] if t.is_meta or t.isnan().any() else t for n, t in made.items()}


def _initialise(module: nn.Module, owner: Any) -> None:
    """Run the initialiser wherever it could reach a buffer, from the leaves up."""
    owner = module if hasattr(module, "_init_weights") else owner
    if any(not buffer.is_meta for buffer in module.buffers()):
        for child in module.children():
            _initialise(child, owner)
        with suppress(Exception):  # what stays NaN is then known by its dtype alone
            owner._init_weights(module)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype if dtype.itemsize > 1 else before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
