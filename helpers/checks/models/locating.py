"""Name the module at which two routes part, although they lay their tokens out differently."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from helpers.checks.models.routes import Route
from helpers.checks.models.trials import Mismatch
from helpers.numerics.divergence.tracing import Call, Trace, Values
from helpers.numerics.model_run import Run
from helpers.numerics.tolerance import allowance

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
    bar = math.sqrt(allowance(dtype, 1) * min(found.error, 1.0)) if found.limit else 0.0
    made, given = _by_module(wrong.made), _by_module(wrong.given)

    def differs(ours: dict[str, Tensor], theirs: dict[str, list[Tensor]]) -> bool:
        if not found.limit:  # the same layout, but the neighbours' rows are meant to differ
            rows = {path: _middle_row(x, found) for path, x in ours.items()}
        else:
            rows = {path: _row(x, found.token, length) for path, x in ours.items()}
        gaps = (_gap(row, theirs.get(path, ())) for path, row in rows.items() if row is not None)
        return any(not gap <= bar for gap in gaps)

    for call, outputs in right.made.items():
        if differs(outputs, made[call.module]):
            caller = right.caller[call]
            if caller and differs(_first_of(right.given[call]), given[call.module]):
                return f"{_name(caller)}, in its own code before {_name(call).rpartition('.')[2]}"
            return _name(call)
    return "none of its modules, so what is done to the logits afterwards"


def _by_module(values: Values) -> dict[str, dict[str, list[Tensor]]]:
    found: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for call, parts in values.items():
        for path, part in parts.items():
            found[call.module][path].append(part)
    return found


def _row(values: Tensor, token: int, length: int) -> Float[Tensor, " width"] | None:
    """The token's values, if the tensor has a row of features for each token."""
    by_token = values.shape[:-1] in ((length,), (1, length), (length, 1))
    return values.flatten(0, -2)[token] if by_token and values.is_floating_point() else None


def _middle_row(values: Tensor, found: Mismatch) -> Float[Tensor, " width"] | None:
    return None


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
