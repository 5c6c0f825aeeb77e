"""Leave a model, and the process around it, as they were."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from helpers.numerics.conversion import is_plain
from helpers.numerics.divergence.deep_state import DeepState
from helpers.numerics.model_run import overwrite
from helpers.numerics.rounding.watching import Experiment


class Snapshot(Experiment):
    """A model's state and settings. A weight that changes inside this context is kept too.

    Copying every weight would double the memory, and few models change one as they run. RWKV does.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._state = DeepState(model, ())
        self._weights = {p.untyped_storage(): p for p in model.parameters() if is_plain(p)}
        self._before: dict[Tensor, Tensor] = {}

    def operate(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func._schema.is_mutable and args and isinstance(args[0], Tensor) and is_plain(args[0]):
            weight = self._weights.get(args[0].untyped_storage())
            if weight is not None and weight not in self._before:
                self._before[weight] = weight.detach().to("cpu", copy=True)
        return func(*args, **kwargs)

    def restore(self) -> None:
        self._state.restore()
        for weight, values in self._before.items():
            overwrite(weight, values)


@contextmanager
def borrowed(model: nn.Module) -> Iterator[Snapshot]:
    """The model in evaluation mode, without gradients or warnings. All is put back afterwards."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False  # eval() may do more, such as merge an adapter
        snapshot = Snapshot(model)
        undo.callback(snapshot.restore)
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(devices))
        undo.enter_context(torch.no_grad())
        undo.enter_context(quiet())
        if dynamo := sys.modules.get("torch._dynamo"):  # generate raises this limit, for good
            undo.enter_context(dynamo.config.patch(recompile_limit=dynamo.config.recompile_limit))
        yield snapshot


@contextmanager
def quiet() -> Iterator[None]:
    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)
