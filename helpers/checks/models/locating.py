"""Name the module at which two routes part, although they lay their tokens out differently."""

import math
from collections import defaultdict
from collections.abc import Iterable
from traceback import walk_tb

import torch
from jaxtyping import Float
from torch import Tensor, nn

from helpers.checks.models import paths
from helpers.checks.models.routes import LEFT_PADDED, PACKED, Route
from helpers.checks.models.trials import Mismatch
from helpers.numerics.divergence.tracing import Call, Trace, Values
from helpers.numerics.model_run import Run
from helpers.numerics.tolerance import allowance

AFTER_OTHERS = (*LEFT_PADDED, paths.left_padded_mask_only, paths.generated_in_a_batch, *PACKED)
BEFORE_OTHERS = (paths.followed, paths.right_padded)
IN_PIECES = (paths.in_pieces, paths.generated_in_a_batch)
ALL_COLUMNS = 256  # for longer sequences, only a sample of each token's values is kept


class _Routed(nn.Module):
    def __init__(self, route: Route) -> None:
        super().__init__()
        self.route, self.inside = route, route.candidate.inner

    def forward(self) -> None:
        self.route()


def first_wrong_module(found: Mismatch, dtype: torch.dtype) -> str:
    """The first module to give the bad token values that it gave no token on the other route.

    If that module's input was already wrong, the code that called it is named.
    """
    routes = (found.expected, found.actual)
    length = len(found.expected.sample.ids)
    step = 1 + length // ALL_COLUMNS
    right, wrong = (
        Trace(Run(_Routed(route), (), {}, lambda x: torch.atleast_1d(x)[..., ::step], None))
        for route in routes
    )
    # Halfway, in orders of magnitude, between rounding and the error that reaches the logits.
    error = min(found.error, 1.0)
    bar = min(math.sqrt(allowance(dtype, 1) * error), error / 4)
    made, given = _by_module(wrong.made), _by_module(wrong.given)

    def differs(ours: dict[str, Tensor], theirs: dict[str, list[Tensor]]) -> bool:
        rows = {path: _row(values, found) for path, values in ours.items()}
        gaps = (_gap(row, theirs.get(path, ())) for path, row in rows.items() if row is not None)
        return any(not gap <= bar for gap in gaps)

    for call, outputs in right.made.items():
        if differs(outputs, made[call.module]):
            caller = right.caller[call]
            if caller and differs(_first_of(right.given[call]), given[call.module]):
                return f"{_name(caller)}, in its own code before {_name(call).rpartition('.')[2]}"
            return _name(call)
    return "no one module was found"


def _by_module(values: Values) -> dict[str, dict[str, list[Tensor]]]:
    found: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for call, parts in values.items():
        for path, part in parts.items():
            found[call.module][path].append(part)
    return found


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


def _gap(row: Float[Tensor, " width"], among: Iterable[Tensor]) -> float:
    """The relative distance to the nearest row. Where there is none to compare with, it is 0."""
    alike = [x.reshape(-1, len(row)) for x in among if x.shape[-1] == len(row) and x.numel()]
    if not (alike and row.isfinite().all() and row.any()):
        return 0.0
    gaps = (torch.cat(alike).double() - row.double()).norm(dim=1).nan_to_num(math.inf)
    return float(gaps.min() / row.double().norm())


def _first_of(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return dict(list(inputs.items())[:1])


def _name(call: Call) -> str:
    return call.module.removeprefix("inside").lstrip(".") or "the model itself"


def module_that_raised(error: Exception, model: nn.Module) -> str:
    """The innermost of the model's modules in the error's traceback."""
    names = {id(module): name for name, module in model.named_modules()}
    owners = (id(frame.f_locals.get("self")) for frame, _ in walk_tb(error.__traceback__))
    return next((names[o] for o in reversed(list(owners)) if o in names), "") or "the model itself"
