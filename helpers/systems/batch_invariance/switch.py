"""Switch an unmodified model over to the batch-invariant kernels."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from helpers.numerics.nested import map_tensors, tensors_in
from helpers.systems.batch_invariance.one_attention import attention
from helpers.systems.batch_invariance.product import linear
from helpers.systems.batch_invariance.row_mean import row_mean

Function = Callable[..., Any]
PARTS = ("product", "norm", "attention")
# These sum in an order that may follow the batch, and have no replacement here.
UNCOVERED = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "grouped_mm"}
UNCOVERED |= {"_grouped_mm", "conv1d", "flex_attention"}


def batch_invariant(parts: Collection[str] = PARTS) -> TorchFunctionMode:
    """A context in which a Llama-style model gives a token the same bits in any batch.

    It replaces `linear`, a last axis's `mean`, `rms_norm` and `scaled_dot_product_attention`.
    Gradients are PyTorch's own, and are not invariant. On a CPU it needs Triton's interpreter.

    Args:
        parts: Which of "product", "norm" and "attention" to replace, for an experiment.

    Raises:
        NotImplementedError: In the context, the model makes a product that is not covered.
    """
    parts = {parts} if isinstance(parts, str) else set(parts)
    if unknown := sorted(parts - set(PARTS)):
        raise ValueError(f"no part is called {unknown[0]!r}; choose from {list(PARTS)}")
    return _Switch({theirs: ours for part in parts for theirs, ours in REPLACED[part].items()})


class _Switch(TorchFunctionMode):
    def __init__(self, replaced: dict[Function, Function]) -> None:
        super().__init__()
        self.replaced = replaced

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (ours := self.replaced.get(function)) is None:
            if getattr(function, "__name__", "") in UNCOVERED:
                _refuse_unless_it_sums_nothing(function.__name__, args)
            return function(*args, **kwargs)
        if ours in (linear, attention):
            args, kwargs = map_tensors(_autocast, (args, kwargs))
        tensors = [values for _, values in tensors_in((args, kwargs))]
        if torch.is_grad_enabled() and any(values.requires_grad for values in tensors):
            return _OursWithTheirGradient.apply(ours, function, (args, kwargs), *tensors)
        return ours(*args, **kwargs)


class _OursWithTheirGradient(torch.autograd.Function):
    """The backward pass makes PyTorch's forward call, and differentiates that."""

    @staticmethod
    def forward(ctx: Any, ours: Function, theirs: Function, given: Any, *tensors: Tensor) -> Any:
        ctx.theirs, ctx.given = theirs, map_tensors(lambda path, _: torch.empty(0), given)
        ctx.save_for_backward(*tensors)
        return ours(*given[0], **given[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        leaves = [
            x.detach().requires_grad_(n) for x, n in zip(ctx.saved_tensors, needed, strict=True)
        ]
        each = iter(leaves)
        args, kwargs = map_tensors(lambda path, _: next(each), ctx.given)
        with torch.enable_grad(), torch._C.DisableTorchFunction():
            result = ctx.theirs(*args, **kwargs)
            found = iter(torch.autograd.grad(result, [x for x in leaves if x.requires_grad], pull))
        return None, None, None, *(next(found) if need else None for need in needed)


def _mean(input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    axes = [dim] if isinstance(dim, int) else list(dim or ())
    if options or not input.ndim or axes not in ([-1], [input.ndim - 1]) or input.itemsize > 4:
        return torch.mean(input, dim, keepdim, **options)
    return row_mean(input)[..., None] if keepdim else row_mean(input)


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    wide = input.float().flatten(-len(normalized_shape))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    normed = (wide * (row_mean(wide.square())[..., None] + eps).rsqrt()).view(input.shape)
    return (normed if weight is None else normed * weight).to(input.dtype)


REPLACED: dict[str, dict[Function, Function]] = {
    "product": {F.linear: linear},
    "norm": {
        torch.mean: _mean,
        Tensor.mean: _mean,
        F.rms_norm: _rms_norm,
        torch.rms_norm: _rms_norm,
    },
    "attention": {F.scaled_dot_product_attention: attention},
}


def _autocast(path: str, values: Tensor) -> Tensor:
    kind = values.device.type
    casts = values.is_floating_point() and torch.is_autocast_enabled(kind)
    return values.to(torch.get_autocast_dtype(kind)) if casts else values


def _refuse_unless_it_sums_nothing(name: str, args: Any) -> None:
    """RoPE's angles are an outer product, whose sums have one term."""
    if not ("matmul" in name and args[0].shape[-1] == 1):
        raise NotImplementedError(
            f"{name} has no batch-invariant kernel; the model must use nn.Linear, and be loaded "
            "with attn_implementation='sdpa'"
        )
