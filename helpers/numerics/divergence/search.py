"""Find the first module at which two runs of a model part ways."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from helpers.numerics import wrappers
from helpers.numerics.divergence.coverage import (
    Coverage,
    coverage_of,
    require_what_matters,
    warn_if_partial,
)
from helpers.numerics.divergence.culprit import with_culprit
from helpers.numerics.divergence.default_loss import random_sum
from helpers.numerics.divergence.first_fault import first_fault
from helpers.numerics.divergence.outcome import SEALED, Divergence
from helpers.numerics.divergence.pairing import Pairing
from helpers.numerics.divergence.saving import capture
from helpers.numerics.divergence.trace_file import Saved, read_trace
from helpers.numerics.divergence.tracing import MODEL, Trace
from helpers.numerics.divergence.two_traces import compare_traces
from helpers.numerics.model_run import Run, Select, fitted
from helpers.numerics.nested import tensors_in
from helpers.numerics.tensors import require_float_dtype
from helpers.runtime.errors import InputError

Model = nn.Module | str | os.PathLike[str]


def first_divergence(
    model_a: Model,
    model_b: Model,
    *inputs: Any,
    inputs_b: Any = None,
    select: Callable[[Tensor], Tensor] | None = None,
    exact: bool = False,
    dtype: torch.dtype | None = None,
    kwargs: Mapping[str, Any] | None = None,
    kwargs_b: Mapping[str, Any] | None = None,
    gradients: bool = False,
    loss: Callable[[Any], Tensor] | None = None,
    names: Mapping[str, str] | None = None,
    covered: Callable[[Coverage], Any] = warn_if_partial,
) -> Divergence | None:
    """The first module to finish with an output that differs between the models, or None.

    Modules are paired by name, past any wrapper, and the rest by their values. They are ordered
    as they finish in `model_a`. If anything differs, both models run a few times more, to tell the
    modules that make an error from those that inherit it. The maker is then watched operator by
    operator, to name the operation and its source line. If only compiled code differs, it is
    compiled again in other ways, to name the stage of `torch.compile`.

    Either model may be the path of a file that `trace` wrote. The two runs are then judged by the
    sensitivity that was measured with each, and the report says how their environments differ.
    The inputs, `select` and `loss` are for a live model only, since a trace has had its own.

    Args:
        model_a: The model that you trust.
        model_b: The suspect. It may be the same model, with other inputs.
        *inputs: The arguments of both models. Tensors are copied with their strides, and converted
            if the models differ in dtype or device. Another object, such as a cache, goes as it is
            to the first run that uses it, and later runs get a copy that was made beforehand.
        inputs_b: Other arguments for `model_b`: a tuple of them, or just one.
        select: Cuts each output tensor, of both models, to the part that is comparable.
        exact: Report any difference, even one that rounding explains.
        dtype: The precision computed in, if that is coarser than the outputs', as with TF32.
        kwargs: Keyword arguments of both models, such as a tokenizer's result.
        kwargs_b: Keyword arguments for `model_b`, in place of `kwargs`.
        gradients: Compare the backward pass too, which comes after the whole forward pass.
        loss: Maps a model's result to the number to differentiate, and implies `gradients`.
            The default is a sum of the outputs with fixed random weights.
        names: Model B's name for modules of model A, such as {"layers.*.mlp": "h.*.ffn"}. A star
            stands for any text, and a module's submodules follow it.
        covered: Is handed the `Coverage` when the answer is None. `print` shows it. The default
            gives a warning if anything was left out.

    Raises:
        ValueError: Nothing differs, but the results or the gradients could not be compared:
            they cannot be paired, or are mostly NaN, or two caches match in no layout.
            Or a file is not a whole trace.
    """
    if not all(isinstance(model, nn.Module | str | os.PathLike) for model in (model_a, model_b)):
        raise TypeError(
            "both models must be torch modules or traces; wrap a plain function in a module"
        )
    require_float_dtype(dtype)
    if inputs_b is not None and not isinstance(inputs_b, tuple | list):
        inputs_b = (inputs_b,)
    if not (isinstance(model_a, nn.Module) and isinstance(model_b, nn.Module)):
        args_b = inputs if inputs_b is None else tuple(inputs_b)
        given = [(inputs, kwargs), (args_b, kwargs if kwargs_b is None else kwargs_b)]
        saved = _as_traces([model_a, model_b], given, select, gradients, loss)
        found, traced = compare_traces(*saved, exact=exact, dtype=dtype, names=names)
        if found is None:
            covered(traced)
        return found
    objective = loss or (partial(random_sum, select=select) if gradients else None)
    args_a, named_a = fitted((inputs, dict(kwargs or {})), model_a, model_b)
    args_b, named_b = fitted((inputs, dict(kwargs or {})), model_b, model_a)
    args_b = args_b if inputs_b is None else tuple(inputs_b)
    named_b = named_b if kwargs_b is None else dict(kwargs_b)
    run_a = Run(model_a, args_a, named_a, select, objective)
    run_b = Run(model_b, args_b, named_b, select, objective).copied(only_from=run_a)

    def paired(run_a: Run, run_b: Run) -> Pairing:
        same_inputs = inputs_b is None and kwargs_b is None
        return Pairing(Trace(run_a), Trace(run_b), names or {}, same_inputs)

    pairing = paired(run_a, run_b)
    if objective and (runs := _with_common_gradients(pairing, own_loss=loss is not None)):
        pairing = paired(*runs)
    found, shown_by = first_fault(pairing, dtype, exact), pairing
    if any(map(wrappers.is_sealed, [*model_a.modules(), *model_b.modules()])):
        pairing = paired(*(trace.run._replace(opened=True) for trace in (pairing.a, pairing.b)))
        if opened := first_fault(pairing, dtype, exact):
            found, shown_by = opened, pairing
        elif found:
            found = replace(found, notes=(*found.notes, SEALED))
    coverage = coverage_of(pairing)
    if found:

        def again() -> Divergence | None:
            return first_fault(paired(shown_by.a.run, shown_by.b.run), dtype, exact)

        return with_culprit(replace(found, coverage=coverage), shown_by, dtype, again)
    require_what_matters(pairing, coverage, exact)
    covered(coverage)
    return None


def _as_traces(
    models: list[Model],
    given: list[tuple[tuple[Any, ...], Mapping[str, Any] | None]],
    select: Select | None,
    gradients: bool,
    loss: Callable[[Any], Tensor] | None,
) -> tuple[Saved, Saved]:
    """Read each file, and then trace the live model, if there is one."""
    files = {i: read_trace(m) for i, m in enumerate(models) if not isinstance(m, nn.Module)}
    if len(files) == 2 and (select or loss or any(args or named for args, named in given)):
        raise TypeError("two traces take no inputs, select or loss; give those to trace()")
    for side, saved in files.items():
        if (gradients or loss) and not saved.runs[0].has_gradients:
            raise InputError(f"{models[side]}: holds no gradients; trace with gradients=True")
    for side, (model, (args, named)) in enumerate(zip(models, given, strict=True)):
        if isinstance(model, nn.Module):
            if not (args or named) and files[1 - side].circumstances.inputs:
                raise TypeError("the live model needs its inputs, after the two models")
            files[side] = capture(model, args, named, select, gradients, loss)
    return files[0], files[1]


def _with_common_gradients(pairing: Pairing, own_loss: bool) -> tuple[Run, Run] | None:
    """The runs, changed so that both differentiate the same thing. None if they already do.

    The default loss takes only the outputs that both models have. And if the caller marked some
    inputs as needing a gradient, the others may be constants to either model.
    """
    a, b = pairing.a, pairing.b
    runs = [a.run, b.run]
    paths = [[p for p in trace.made[MODEL] if p not in trace.kept_inside] for trace in (a, b)]
    common = {p: pairing.places[MODEL, p][1] for p in paths[0] if (MODEL, p) in pairing.places}
    if not own_loss and [list(common), list(common.values())] != paths:
        for side, kept in enumerate([list(common), list(common.values())]):
            runs[side] = runs[side]._replace(
                loss=partial(random_sum, select=a.run.select, paths=kept)
            )
    given = dict((*tensors_in(a.run.args), *tensors_in(a.run.kwargs)))
    if any(values.requires_grad for values in given.values()):
        unmarked = [path for path, values in given.items() if not values.requires_grad]
        places = {path: (MODEL.going(True), f"input{path}") for path in unmarked}
        if constants := {p for p, at in places.items() if (at in a.absent) != (at in b.absent)}:
            runs = [run._replace(constants=frozenset(constants)) for run in runs]
    return None if runs[0] is a.run else (runs[0], runs[1])
