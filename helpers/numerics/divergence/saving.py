"""Save a run of a model, to compare it with one from another process, release or machine."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from helpers.numerics import wrappers
from helpers.numerics.divergence.circumstances import circumstances_of
from helpers.numerics.divergence.default_loss import random_sum
from helpers.numerics.divergence.magnification import measure
from helpers.numerics.divergence.trace_file import Saved, SavedRun, write_trace
from helpers.numerics.divergence.tracing import Trace
from helpers.numerics.model_run import Run, Select
from helpers.numerics.nested import tensors_in
from helpers.numerics.snapshot import Snapshot
from helpers.runtime.errors import InputError
from helpers.runtime.files import atomic_file


def trace(
    model: nn.Module,
    *inputs: Any,
    to: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    select: Callable[[Tensor], Tensor] | None = None,
    gradients: bool = False,
    loss: Callable[[Any], Tensor] | None = None,
    sensitivity: bool = True,
) -> Path:
    """Run the model, and save what each module was given and made, in order, with the environment.

    `first_divergence(path_a, path_b)` and `casebook compare` take two such files. The saved run is
    as a plain call would be, and the model is left as one plain call leaves it.

    Args:
        model: Any torch module.
        *inputs: Its arguments.
        to: The file to write. One that exists is replaced, once the new one is whole, and its
            permissions are kept.
        kwargs: Its keyword arguments, such as a tokenizer's result.
        select: Cuts each tensor to the part that is to be kept.
        gradients: Save the backward pass too, and the weights.
        loss: Maps the result to the number to differentiate, and implies `gradients`.
        sensitivity: Run four or five times more, to measure how the model magnifies rounding.
            Without that, a deep model or a router in half precision can raise a false alarm.

    Returns:
        The file's path.

    Raises:
        InputError: The file cannot be written. Its folder is tried before the model runs.
    """
    if not isinstance(model, nn.Module):
        raise TypeError("the model must be a torch module; wrap a plain function in one")
    path = Path(to).expanduser()
    with ExitStack() as stack:  # so that an OSError from the model is not blamed on the file
        with _naming(path):
            _check_writable(path)
            file = stack.enter_context(atomic_file(path))
        saved = capture(model, inputs, kwargs, select, gradients, loss, sensitivity)
        if not any(x.numel() for made in saved.runs[-1].made.values() for x in made.values()):
            raise ValueError("no module returned any values, so there is nothing to save")
        with _naming(path), stack.pop_all():
            write_trace(saved, file)
    return path


def capture(
    model: nn.Module,
    inputs: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    select: Select | None,
    gradients: bool,
    loss: Callable[[Any], Tensor] | None,
    sensitivity: bool = True,
) -> Saved:
    """All that a trace's file holds. A model with compiled or fused parts gives two runs."""
    summed: list[str] = []

    def default_loss(result: Any) -> Tensor:
        summed[:] = [path for path, _ in tensors_in(result)]
        return random_sum(result, select)

    objective = loss or (default_loss if gradients else None)
    run = Run(model, inputs, dict(kwargs or {}), select, objective)
    circumstances = circumstances_of(run)
    sealed = any(map(wrappers.is_sealed, model.modules()))
    start = (
        Snapshot(model, *(x for x in (*inputs, *run.kwargs.values()) if not isinstance(x, Tensor)))
        if sensitivity or sealed
        else None
    )
    first = Trace(run)
    first.run = first.run._replace(start=start)
    traces = [first, Trace(first.run._replace(opened=True))] if sealed else [first]
    runs = list(map(partial(_kept, sensitivity=sensitivity), traces))
    return Saved(runs, circumstances, summed if objective and not loss else None)


def _kept(live: Trace, sensitivity: bool) -> SavedRun:
    kept = SavedRun.of(live)
    try:
        if sensitivity:
            kept.gains, kept.decisions = measure(live)
    except Exception as error:  # a model may not survive having its outputs replaced
        warnings.warn(
            f"the trace has no sensitivity, as measuring it failed: {error}", stacklevel=4
        )
    return kept


def _check_writable(path: Path) -> None:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise InputError(f"{path}: is not a regular file; to= takes the name of one")
    if not target.parent.exists():
        raise InputError(f"{path}: its folder does not exist")
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"{path}: is read-only")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be written: {cause}") from error
