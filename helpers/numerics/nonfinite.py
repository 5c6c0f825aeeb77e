"""Find the operation that makes the NaN or the infinity which reaches a model's result."""

import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from helpers.numerics import wrappers
from helpers.numerics.model_run import Run
from helpers.numerics.nested import tensors_in
from helpers.numerics.origins import NonFinite, Origins, can_be_nonfinite, nonfinite_kind

COMPILED = "compiled or fused code: run one operator at a time, all is finite"


def first_nonfinite(
    model: nn.Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
) -> NonFinite | None:
    """Where the NaN or infinity in the model's result, or else in its gradients, first arose.

    A value that never reaches the result, such as a mask's minus infinity, is no finding. The
    backward pass is checked if the result has one. The model is left as one plain call leaves it.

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
        outputs = _outputs(again)
        for backward, tensors in enumerate([outputs, _gradients(again, outputs, nullcontext())]):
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
    for path, values in _inputs(run):
        watcher.account_for(values, "", path, maybe_mask=True)
    with (
        register_module_forward_pre_hook(watcher.enter),
        register_module_forward_hook(watcher.leave, always_call=True),
        watcher,
    ):
        outputs = _outputs(run)
    if not any(can_be_nonfinite(values) and values.numel() for values in outputs):
        raise ValueError("the model returned no floating-point tensor, so nothing was checked")
    return watcher.origin_of(outputs) or watcher.origin_of(_gradients(run, outputs, watcher))


def _inputs(run: Run) -> list[tuple[str, Tensor]]:
    return [*tensors_in(run.args, "input"), *tensors_in(run.kwargs, "input")]


def _outputs(run: Run) -> list[Tensor]:
    result = run.model(*run.args, **run.kwargs)
    return [values for _, values in tensors_in(run.loss(result) if run.loss else result)]


def _gradients(
    run: Run, outputs: list[Tensor], watcher: AbstractContextManager[Any]
) -> list[Tensor]:
    outputs = [values for values in outputs if values.requires_grad]
    leaves = [t for t in (*run.model.parameters(), *dict(_inputs(run)).values()) if t.requires_grad]
    if not (outputs and leaves):
        return []
    pulls = [torch.ones_like(values) if run.loss else _pull(values) for values in outputs]
    with watcher:  # unlike backward(), this leaves each parameter's .grad as it was
        gradients = torch.autograd.grad(outputs, leaves, pulls, allow_unused=True)
    return [gradient for gradient in gradients if gradient is not None]


def _pull(values: Tensor) -> Tensor:
    """A gradient of a mean's size. Equal ones would hide faults, as softmax turns them to zero."""
    weights = torch.rand(values.shape, generator=torch.Generator().manual_seed(0)) + 0.5
    return (weights / max(1, values.numel())).to(values)
