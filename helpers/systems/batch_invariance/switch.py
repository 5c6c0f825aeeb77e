"""Switch an unmodified model over to the batch-invariant kernels, and refuse what they lack."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from helpers.systems.batch_invariance import hooks, operators
from helpers.systems.batch_invariance.eager_attention import SoftmaxTracker
from helpers.systems.batch_invariance.operators import REPLACED, aten
from helpers.systems.batch_invariance.pointwise import pointwise

PARTS = ("product", "norm", "attention")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def batch_invariant(parts: Collection[str] = PARTS) -> TorchDispatchMode:
    """Return a context in which a token's logits are bitwise identical in any batch.

    It replaces matmuls, `scaled_dot_product_attention`, and reductions such as sums, norms and
    softmax. Any other operator runs only if it is known to have no floating-point reduction.
    Gradients are PyTorch's own, and are not invariant. On a CPU it needs Triton's interpreter.

    Args:
        parts: Which of "product", "norm" and "attention" to replace, for an experiment.
            "norm" has all the other reductions. A part that is left out stays PyTorch's.

    Raises:
        NotImplementedError: In the context, an operator is neither replaced nor known to be safe.
        ValueError: In the context, a kernel does not take its arguments, such as a float mask.
    """
    parts = {parts} if isinstance(parts, str) else set(parts)
    if unknown := sorted(parts - set(PARTS)):
        raise ValueError(f"no part is called {unknown[0]!r}; choose from {list(PARTS)}")
    return _Switch(parts)


class _Switch(TorchDispatchMode):
    supports_higher_order_operators = True  # so as to refuse them by name

    def __init__(self, parts: set[str]) -> None:
        super().__init__()
        self.parts = parts
        self.exits: list[ExitStack] = []
        self.tracker = SoftmaxTracker()

    def __enter__(self) -> Self:
        self.exits.append(ExitStack())
        self.exits[-1].enter_context(_HOOKS.installed())
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        with self.exits.pop():
            super().__exit__(*error)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operator, OpOverload):
            raise _refusal(operator.name())
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # the subclass goes first, and we see the operators that it calls
        tensors = _tensors_in(*args, *kwargs.values())
        backend = "CUDA" if any(x.is_cuda for x in tensors) else "CPU"
        stays_whole = operator is hooks.SDPA and "attention" in self.parts.union(
            _active_parts() or ()
        )
        if _is_composite(operator, backend) and not stays_whole:
            return self._decompose(operator, backend, args, kwargs)
        # Gradients stay PyTorch's, but checkpointing must recompute the forward pass as it was.
        if hooks.in_backward() and not (torch.is_grad_enabled() or stays_whole):
            return operator(*args, **kwargs)
        result = self._run(operator, tensors, args, kwargs)
        if "attention" in self.parts and _replacement(operator)[0] in (None, "norm"):
            self.tracker.follow(operator, tensors, result)
        return result

    def _decompose(self, operator: OpOverload, backend: str, args: Args, kwargs: Kwargs) -> Any:
        """Run a composite operator's pieces in this mode. Inference mode hands them over whole."""
        if operator in hooks.KEPT_WHOLE and operator is not hooks.SDPA and "product" in self.parts:
            run = hooks.in_fixed_order
        else:
            run = hooks.decompose
        # An operator without an autocast rule of its own leaves autocast on for its pieces.
        has_rule = _has_kernel(operator, f"Autocast{backend}")
        with nullcontext() if has_rule else enable_reentrant_dispatch(), self:
            return run(operator, *args, **kwargs)

    def _run(self, operator: OpOverload, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
        if operators.is_pointwise(operator):
            return pointwise(operator, *args, **kwargs)
        if _is_exact(operator, tensors, kwargs) or operators.adds_nothing(operator, args, kwargs):
            return operator(*args, **kwargs)
        part, ours = _replacement(operator)
        if part in self.parts and ours and all(map(_is_dense_and_real, tensors)):
            if part == "product" and not hooks.in_backward():
                self.tracker.check(*args[-2:])
            return _call_as(operator, ours, args, kwargs)
        if (part and part not in self.parts) or hooks.in_backward():
            return operator(*args, **kwargs)
        raise _refusal(str(operator))


def _active_parts() -> set[str] | None:
    """Return the parts that this thread's open contexts replace, or None outside any."""
    modes = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, _Switch)]
    return {part for mode in modes for part in mode.parts} if modes else None


_HOOKS = hooks.Hooks(_active_parts)


def _refusal(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"{name} has no batch-invariant kernel for these arguments, and its result may depend on "
        "the batch; call it outside batch_invariant()"
    )


def _tensors_in(*values: Any) -> list[Tensor]:
    """Return the tensors among an operator's arguments, which nest no deeper than one list."""
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return [x for x in flat if isinstance(x, Tensor)]


def _is_exact(operator: OpOverload, tensors: list[Tensor], kwargs: Kwargs) -> bool:
    """Return whether a call has no values to compute from, or is ATen's and on integers."""
    if all(x.is_meta for x in tensors):
        return True
    if operator.namespace != "aten":
        return False
    dtypes = [kwargs["dtype"]] if kwargs.get("dtype") else [x.dtype for x in tensors]
    inexact = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return not inexact and operator is not aten.logsumexp.default


def _is_dense_and_real(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or x.is_complex())


def _has_kernel(operator: OpOverload, key: str) -> bool:
    name = operator.name()
    exists = torch._C._dispatch_has_kernel(name)
    return exists and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


@cache
def _is_composite(operator: OpOverload, backend: str) -> bool:
    """Return whether PyTorch runs this operator as other operators, with no kernel of its own."""
    own = _has_kernel(operator, backend) or _has_kernel(operator, "CompositeExplicitAutograd")
    return _has_kernel(operator, "CompositeImplicitAutograd") and not own


@cache
def _replacement(operator: OpOverload) -> tuple[str | None, Callable[..., Any] | None]:
    """Return the part and our function for an operator, or for its in-place or `out=` form."""
    if operators.name_of(operator) in operators.ATTENTION_BACKENDS:
        return "attention", None
    for part, replaced in REPLACED.items():
        for theirs, ours in replaced.items():
            if _signature(theirs) == _signature(operator):
                return part, ours
    return None, None


@cache
def _signature(operator: OpOverload) -> tuple[str, ...]:
    inputs = (argument.name for argument in operator._schema.arguments if not argument.is_out)
    return operators.name_of(operator), *inputs


def _call_as(operator: OpOverload, ours: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Call our function, and put its results where an in-place or `out=` form would."""
    schema = operator._schema
    if not schema.is_mutable:
        return ours(*args, **kwargs)
    outs = {one.name: kwargs[one.name] for one in schema.arguments if one.is_out}
    results = tree_leaves(ours(*args, **{k: v for k, v in kwargs.items() if k not in outs}))
    targets = list(outs.values()) or [args[0]]
    for target, result in zip(targets, results, strict=True):
        (target.resize_(result.shape) if outs else target).copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)
