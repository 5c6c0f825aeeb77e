"""Hooks for what a dispatch mode does not see. They are installed while any context is open."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.nn.modules.module import register_module_forward_hook

aten = torch.ops.aten
SDPA = aten.scaled_dot_product_attention.default
# Autograd takes these apart before a dispatch mode sees them, and chooses the pieces by shape.
KEPT_WHOLE = (SDPA, aten.einsum.default, aten.linalg_multi_dot.default, aten.chain_matmul.default)
OUR_KERNELS = {"_attend", "_means", "_product", "_spans", "_sums"}


class Hooks:
    """Process-wide hooks, which act only in a thread for which `parts()` is not None."""

    def __init__(self, parts: Callable[[], set[str] | None]) -> None:
        self.parts = parts
        self.lock, self.users, self.undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Keep the hooks installed until the last of their users has left."""
        with self.lock:
            if not self.users:
                self.undo = self._install()
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.undo.close()

    def _install(self) -> ExitStack:
        with ExitStack() as undo:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            library = torch.library.Library("aten", "IMPL")
            undo.callback(library._destroy)
            for operator in KEPT_WHOLE:
                for key in ("AutogradCPU", "AutogradCUDA"):
                    library.impl(operator, partial(self._before_autograd, operator), key)
            undo.enter_context(register_module_forward_hook(self._after_module, with_kwargs=True))
            triton.knobs.runtime.launch_enter_hook.add(self._before_launch)
            undo.callback(triton.knobs.runtime.launch_enter_hook.remove, self._before_launch)
            return undo.pop_all()

    def _before_autograd(self, operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
        parts = self.parts() or set()
        if operator is SDPA and "attention" in parts:
            return _Attention.apply(args[3:], kwargs, *args[:3])
        if operator is not SDPA and "product" in parts:
            return in_fixed_order(operator, *args, **kwargs)
        return decompose(operator, *args, **kwargs)

    def _after_module(self, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if "rope_type" in vars(module) and self.parts() is not None:
            _check_rope(module, *args, **kwargs)

    def _before_launch(self, metadata: Any) -> None:
        name = metadata.get()["name"]
        if name not in OUR_KERNELS and self.parts() is not None and not in_backward():
            raise NotImplementedError(
                f"the Triton kernel {name} is not known to be batch-invariant"
            )


def in_backward() -> bool:
    """Return whether autograd's engine made the current call."""
    return torch._C._current_graph_task_id() != -1


def decompose(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operator as the operators that eager PyTorch builds it from."""
    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def in_fixed_order(operator: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """Run a chain of matmuls from left to right, and not in the cheapest order for its shapes."""
    if operator is aten.einsum.default:
        return decompose(operator, *args)  # without opt_einsum's `path`
    out, *factors = args[0]
    for factor in factors:
        out = out @ factor
    return out


class _Attention(torch.autograd.Function):
    """Hand the whole call to the dispatch mode. The backward pass differentiates PyTorch's."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], keywords: Any, *qkv: Tensor) -> Tensor:
        ctx.options, ctx.keywords = options[1:], keywords
        ctx.save_for_backward(*qkv, options[0] if options else None)
        with torch._C._AutoDispatchBelowAutograd():
            return SDPA(*qkv, *options, **keywords)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, mask = ctx.saved_tensors
        leaves = [x.detach().requires_grad_() for x in qkv]
        with torch.enable_grad():
            out = decompose(SDPA, *leaves, mask, *ctx.options, **ctx.keywords)
        return None, None, *torch.autograd.grad(out, leaves, grad_output)


def _check_rope(
    rope: Any, x: Any = None, position_ids: Any = None, layer_type: Any = None, *_: Any, **__: Any
) -> None:
    """Refuse positions at which a transformers RoPE rescales itself for the longest request."""
    settings = getattr(getattr(rope, "config", None), "rope_parameters", None) or {}
    settings = settings.get(layer_type, settings)
    kind = settings.get("rope_type", "default")
    if "dynamic" in kind:  # at the full length, it keeps the scale of an earlier, longer call
        longest = rope.config.max_position_embeddings - 1
    elif kind == "longrope" or (kind != "default" and "long_mscale" in settings):
        longest = settings["original_max_position_embeddings"]
    else:
        return
    if position_ids is None or position_ids.max() >= longest:
        raise NotImplementedError(
            f"past {longest} tokens, {kind} RoPE depends on the longest request in the call, so "
            "it cannot be batch-invariant"
        )
