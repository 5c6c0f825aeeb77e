"""Narrow a mismatch down to its smallest sample, and to the first module that goes wrong."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from traceback import walk_tb
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from helpers.checks.models.paths import Ids
from helpers.checks.models.scenarios import RunError, Sample, Scenario, Slot
from helpers.numerics.distances import ONE_ROW, as_rows, distance
from helpers.numerics.judge import ID_ULPS
from helpers.numerics.nested import tensors_in
from helpers.numerics.shrinking import shrink
from helpers.numerics.tolerance import Tolerance
from helpers.numerics.wrappers import watchable

MOST_TOKENS = 6000  # that are run while one case is shrunk
MOST_CALLS = 40
FAINTER = 30  # a smaller case may show the bug this many times more faintly
ROWS_AT_ONCE = 64
ROOT = "the model itself"
INPUT = "input"

Row = Float[Tensor, " features"]


class Mismatch(NamedTuple):
    """Two scenarios that should agree, and do not.

    Attributes:
        token: The first token of the sequence whose logits are wrong.
        error: The relative error of the worst token.
        limit: The error that rounding explains. It is 0 for a leak, where no bit may differ.
        atol: A difference of two logits that rounding stays under, and the bug does not.
        text: The error and its limit, in words.
    """

    actual: Scenario
    expected: Scenario
    token: int
    error: float
    limit: float
    atol: float
    text: str


class Call(NamedTuple):
    """One call of a module. Calls are numbered as they begin."""

    number: int
    module: str
    caller: str


def smallest_sample(found: Mismatch, dtype: torch.dtype) -> Sample:
    """Return a small sample that seems to show the same bug, by a test that measures no noise.

    Only the parts that the path uses are cut, and each keeps a token.
    """
    sample, used = found.actual.sample, found.actual.arguments()
    parts = [sample.prompt, sample.rest] if "prompt" in used else [sample.ids]
    if "other" in used:
        parts.append(sample.other)
    tolerance, error = Tolerance(dtype, ID_ULPS["layout"]), min(found.error, 1.0)
    # In place of the noise: the error must stay clear of the limit, or else nearly as large.
    least_error = max(min(ONE_ROW * found.limit, error / 2), error / FAINTER)
    calls_left = min(MOST_CALLS, 4 + MOST_TOKENS // found.actual.length)

    def sample_of(kept: list[Ids]) -> Sample:
        rest = kept[1] if "prompt" in used else sample.rest[:0]
        return Sample(kept[0], rest, kept[-1] if "other" in used else sample.other)

    def fails(kept: list[Ids]) -> bool:
        nonlocal calls_left
        if len(kept) < len(parts) or not calls_left:
            return False
        if list(map(len, kept)) == list(map(len, parts)):
            return True
        calls_left -= 1
        actual, expected = found.actual.on(sample_of(kept)), found.expected.on(sample_of(kept))
        try:
            logits, reference = actual.run(), expected.run()[-actual.rows :]
        except RunError:  # this sample is too short for the model, or shows another bug
            return False
        if logits.shape != reference.shape:
            return True
        gap = distance(logits, reference, dtype)
        return tolerance.judge_distance(gap).wrong and float(gap.local.max()) > least_error

    return sample_of(shrink(fails, parts, max_calls=10 * MOST_CALLS))


def first_wrong_module(found: Mismatch, dtype: torch.dtype) -> str:
    """Return the first module whose output for the bad token the other scenario never computes.

    The two batch, pad and split their tokens differently, so each of the reference's rows is
    compared with the nearest row. If a module's input was already wrong, its caller is named.
    """
    slot = found.expected.slot_of(found.token)
    expected: dict[tuple[str, str], dict[Call, Row]] = defaultdict(dict)
    nearest: dict[tuple[Call, str], tuple[float, Row]] = {}

    def keep_row(call: Call, path: str, values: Tensor) -> None:
        row = _row_at(slot, values)
        if row is not None and row.isfinite().all() and row.any():
            expected[call.module, path][call] = row.clone()

    def keep_nearest(call: Call, path: str, values: Tensor) -> None:
        for reference_call, row in expected[call.module, path].items():
            if values.shape[-1:] == row.shape and values.numel():
                gap, closest = _nearest_row(row, as_rows(values))
                key = reference_call, path
                if key not in nearest or gap < nearest[key][0]:
                    nearest[key] = gap, closest

    calls = _watch(found.expected, keep_row)
    _watch(found.actual, keep_nearest)
    # Halfway, in orders of magnitude, between rounding and the error that reaches the logits.
    error = min(found.error, 1.0)
    tolerance = Tolerance.chosen(min(math.sqrt(Tolerance(dtype).limit() * error), error / 4))
    wrong: dict[Call, set[str]] = defaultdict(set)
    for (call, path), (_, closest) in nearest.items():
        if tolerance.judge(closest[None], expected[call.module, path][call][None]).wrong:
            wrong[call].add(path)
    for call in calls:
        if wrong[call] - {INPUT}:
            if call.module and INPUT in wrong[call]:
                name = call.module.rpartition(".")[2]
                return f"{call.caller or ROOT}, in its own code before {name}"
            return call.module or ROOT
    return "no one module was found"


def module_that_raised(error: Exception, model: nn.Module) -> str:
    """Return the innermost of the model's modules in the error's traceback."""
    names = {id(module): name for name, module in model.named_modules()}
    innermost = ""
    for frame, _ in walk_tb(error.__traceback__):
        innermost = names.get(id(frame.f_locals.get("self")), innermost)
    return innermost or ROOT


def _watch(scenario: Scenario, see: Callable[[Call, str, Tensor], None]) -> list[Call]:
    """Run a scenario, show `see` each module's first input and its outputs, and return the calls.

    The calls are in the order in which they end.
    """
    running: list[Call] = []
    finished: list[Call] = []

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = Call(len(running) + len(finished), name, running[-1].module if running else "")
        running.append(call)
        inputs = [values for _, values in tensors_in((args, kwargs))]
        if inputs:
            see(call, INPUT, inputs[0])

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        finished.append(running.pop())
        for path, values in tensors_in(result, "output"):
            see(finished[-1], path, values)

    inner = scenario.target.inner
    with ExitStack() as hooks:
        for name, module in ({"": inner} | watchable(inner, False)).items():
            before = partial(enter, name)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        scenario.run()
    return finished


def _row_at(slot: Slot, values: Tensor) -> Row | None:
    """Return one token's activations, if the tensor has a row for each token of the call."""
    if values.ndim not in (2, 3) or not values.is_floating_point():
        return None
    rows = as_rows(values)
    batch_first = len(values) % slot.batch == 0
    if len(rows) != slot.batch * slot.width or not batch_first:
        return None
    return rows[slot.batch // 2 * slot.width + slot.column]


def _nearest_row(row: Row, among: Float[Tensor, "rows features"]) -> tuple[float, Row]:
    """Return the L2 distance to the nearest row, and a copy of that row."""
    wide = row.double()
    gaps = torch.cat([(block.double() - wide).norm(dim=1) for block in among.split(ROWS_AT_ONCE)])
    gap, index = gaps.nan_to_num(math.inf).min(dim=0)
    return float(gap), among[index].clone()
