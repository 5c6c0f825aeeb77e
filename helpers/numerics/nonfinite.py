"""Find the operation that makes the NaN or the infinity which reaches a model's result."""

import math
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from helpers.numerics import wrappers
from helpers.numerics.conversion import as_dense
from helpers.numerics.model_run import Run
from helpers.numerics.nested import ARRAYS, is_numeric, leaves, tensors_in
from helpers.numerics.origins import NonFinite, Origins, can_be_nonfinite, nonfinite_kind

COMPILED = "compiled or fused code: run one operator at a time, all is finite"
OUTSIDE = "code outside PyTorch, such as NumPy's or Python's arithmetic"


def first_nonfinite(
    model: nn.Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
) -> NonFinite | None:
    """Where the NaN or infinity in the model's result, or else in its gradients, first arose.

    A value that never reaches the result, such as a mask's minus infinity, is no finding. The
    backward pass is checked if the result has one. The model is left as one plain call leaves it.
    The result includes numbers, NumPy arrays, and what an object such as a KV cache holds.

    Args:
        kwargs: Keyword arguments of the model.
        loss: Maps the result to the number that is checked and differentiated in its place.

    Returns:
        None if the result and the gradients are all finite.
    """
    if not isinstance(model, nn.Module):
        raise TypeError("the model must be a torch module; wrap a plain function in one")
    run = Run(model, inputs, dict(kwargs or {}), None, loss)
    may_be_compiled = "torch._dynamo" in sys.modules or any(
        map(wrappers.is_sealed, model.modules())
    )
    unwatched = _with_own_inputs(run).repeatable() if may_be_compiled else None
    with wrappers.opened(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*global hooks on modules")
        found = _watched(run)
    if found or unwatched is None:
        return found
    differentiates = torch.is_grad_enabled()
    with unwatched.from_start() as again, torch.set_grad_enabled(differentiates):
        outputs, others = _outputs(_result(again))
        forward = outputs + others
        for backward, tensors in enumerate([forward, _gradients(again, outputs, nullcontext())]):
            if kind := next(filter(None, map(nonfinite_kind, tensors)), None):
                return NonFinite("", COMPILED, kind, bool(backward))
    return None


def _with_own_inputs(run: Run) -> Run:
    """The watched run gets the caller's tensors, and may change them."""
    args, kwargs = run.inputs()
    twin = run._replace(args=args, kwargs=kwargs)
    for (_, copied), (_, given) in zip(_inputs(twin), _inputs(run), strict=True):
        copied.requires_grad_(given.requires_grad and given.is_leaf)
    return twin


def _watched(run: Run) -> NonFinite | None:
    model, watcher = run.model, Origins(run.model)
    for module in model.modules():
        for name, values in [*module.named_parameters("", False), *module.named_buffers("", False)]:
            if not nn.parameter.is_lazy(values):
                watcher.account_for(values, watcher.names[id(module)], f"its stored {name}", True)
    for _, path, values in (*leaves(run.args, path="input"), *leaves(run.kwargs, path="input")):
        if isinstance(values, Tensor):
            watcher.account_for(values, "", path, maybe_mask=True)
    with (
        register_module_forward_pre_hook(watcher.enter),
        register_module_forward_hook(watcher.leave, always_call=True),
        watcher,
    ):
        result = _result(run)
    outputs, others = _outputs(result)
    if not any(can_be_nonfinite(values) and values.numel() for values in outputs + others):
        raise ValueError("the model returned no floating-point tensor, so nothing was checked")
    if found := watcher.origin_of(outputs):
        return found
    if kind := next(filter(None, map(nonfinite_kind, others)), None):
        return watcher.read_out or NonFinite("", OUTSIDE, kind)
    return watcher.origin_of(_gradients(run, outputs, watcher))


def _inputs(run: Run) -> list[tuple[str, Tensor]]:
    return [*tensors_in(run.args, "input"), *tensors_in(run.kwargs, "input")]


def _result(run: Run) -> Any:
    result = run.model(*run.args, **run.kwargs)
    return run.loss(result) if run.loss else result


def _outputs(result: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return the result's tensors, and its other numbers as tensors.

    An object may also keep a mask, or a setting such as a limit of infinity. Those are left out.
    """
    direct = {leaf.path for leaf in leaves(result, kept=())}
    tensors, others = [], []
    for _, path, value in leaves(result, kept=(*ARRAYS, float, np.floating)):
        if not is_numeric(value) or (path not in direct and _is_meant(value)):
            continue
        if isinstance(value, Tensor):
            tensors.append(value)
            continue
        if isinstance(value, np.ndarray) and isinstance(value.base, Tensor):  # from numpy()
            tensors += [value.base] if nonfinite_kind(as_dense(value)) else []
        others.append(as_dense(value))
    return tensors, others


def _is_meant(value: Any) -> bool:
    """Return whether it is an infinite setting, or a mask: zeros and minus infinity."""
    if not isinstance(value, ARRAYS):
        return math.isinf(value)
    if not isinstance(value, Tensor) or nonfinite_kind(value) != "infinity":
        return False
    values = as_dense(value)
    return bool(((values == 0) | (values == -math.inf)).all())


def _gradients(
    run: Run, outputs: list[Tensor], watcher: AbstractContextManager[Any]
) -> list[Tensor]:
    outputs = [values for values in outputs if values.requires_grad]
    inputs = [t for t in (*run.model.parameters(), *dict(_inputs(run)).values()) if t.requires_grad]
    if not (outputs and inputs):
        return []
    pulls = [torch.ones_like(values) if run.loss else _pull(values) for values in outputs]
    with watcher:  # unlike backward(), this leaves each parameter's .grad as it was
        gradients = torch.autograd.grad(outputs, inputs, pulls, allow_unused=True)
    return [gradient for gradient in gradients if gradient is not None]


def _pull(values: Tensor) -> Tensor:
    """A gradient of a mean's size. Equal ones would hide faults, as softmax turns them to zero."""
    weights = torch.rand(values.shape, generator=torch.Generator().manual_seed(0)) + 0.5
    return (weights / max(1, values.numel())).to(values)
