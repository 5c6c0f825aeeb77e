"""Name the module at which two routes part, although they lay their tokens out differently."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from traceback import walk_tb
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from helpers.checks.models import paths
from helpers.checks.models.routes import LEFT_PADDED, PACKED, Route
from helpers.checks.models.trials import Mismatch
from helpers.numerics.nested import tensors_in
from helpers.numerics.tolerance import allowance
from helpers.numerics.wrappers import watchable

AFTER_OTHERS = (*LEFT_PADDED, paths.left_padded_mask_only, paths.generated_in_a_batch, *PACKED)
BEFORE_OTHERS = (paths.followed, paths.right_padded)
IN_PIECES = (paths.in_pieces, paths.generated_in_a_batch)


def first_wrong_module(found: Mismatch, dtype: torch.dtype) -> str:
    """The first module to give the bad token values that it gave no token on the other route.

    If that module's input was already wrong, the code that called it is named.
    """
    rows: dict[tuple[str, str], list[tuple[int, Tensor]]] = defaultdict(list)
    gaps: dict[tuple[int, str], float] = {}

    def keep(call: int, module: str, path: str, values: Tensor) -> None:
        row = _row(values, found)
        if row is not None and row.isfinite().all() and row.any():
            rows[module, path].append((call, row.to(torch.float64, copy=True)))

    def match(_: int, module: str, path: str, values: Tensor) -> None:
        for call, row in rows[module, path]:
            if values.shape[-1:] == row.shape and values.numel():
                blocks = values.reshape(-1, len(row)).split(64)
                norms = torch.cat([(block - row).norm(dim=1) for block in blocks])
                gap = float(norms.nan_to_num(math.inf).min() / row.norm())
                gaps[call, path] = min(gap, gaps.get((call, path), math.inf))

    calls = _watch(found.expected, keep)
    _watch(found.actual, match)
    # Halfway, in orders of magnitude, between rounding and the error that reaches the logits.
    error = min(found.error, 1.0)
    bar = min(math.sqrt(allowance(dtype, 1) * error), error / 4)
    wrong = {place for place, gap in gaps.items() if gap > bar}
    outputs = {call for call, path in wrong if path != "input"}
    for call, module, caller in calls:
        if call in outputs:
            if module and (call, "input") in wrong:
                before = module.rpartition(".")[2]
                return f"{caller or 'the model itself'}, in its own code before {before}"
            return module or "the model itself"
    return "no one module was found"


def _watch(
    route: Route, see: Callable[[int, str, str, Tensor], None]
) -> list[tuple[int, str, str]]:
    """Run a route, and return each call's number, module and caller, in the order of their ends."""
    stack: list[tuple[int, str, str]] = []
    finished: list[tuple[int, str, str]] = []

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        stack.append((len(stack) + len(finished), name, stack[-1][1] if stack else ""))
        for _, values in list(tensors_in((args, kwargs)))[:1]:
            see(stack[-1][0], name, "input", values)

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        finished.append(stack.pop())
        for path, values in tensors_in(result, "output"):
            see(*finished[-1][:2], path, values)

    inner = route.candidate.inner
    with ExitStack() as hooks:
        for name, module in ({"": inner} | watchable(inner, False)).items():
            before = partial(enter, name)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        route()
    return finished


def _row(values: Tensor, found: Mismatch) -> Float[Tensor, " width"] | None:
    """The bad token's values on the expected route, if the tensor has a row for each token."""
    route = found.expected
    place, length = found.token, len(route.sample.ids)
    if route.path in AFTER_OTHERS:
        place, length = place + len(route.sample.other), length + len(route.sample.other)
    elif route.path in BEFORE_OTHERS:
        length += len(route.sample.other)
    if values.ndim not in (2, 3) or not values.is_floating_point():
        return None
    if values.shape[:-1] in ((length,), (1, length), (length, 1)):
        return values.flatten(0, -2)[place]
    if values.shape[:-1] == (3, length):
        return values[1, place]
    # A run in pieces has other tokens at each call. Their last comes after the bad one, or is it.
    return values[len(values) // 2, -1] if route.path in IN_PIECES and values.ndim == 3 else None


def module_that_raised(error: Exception, model: nn.Module) -> str:
    """The innermost of the model's modules in the error's traceback."""
    names = {id(module): name for name, module in model.named_modules()}
    owners = (id(frame.f_locals.get("self")) for frame, _ in walk_tb(error.__traceback__))
    return next((names[o] for o in reversed(list(owners)) if o in names), "") or "the model itself"
