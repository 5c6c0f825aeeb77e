"""Leave a model, and the process around it, as they were."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from transformers.utils import logging

from helpers.numerics.snapshot import Snapshot


@contextmanager
def borrowed(model: nn.Module) -> Iterator[Snapshot]:
    """The model in evaluation mode, without gradients or warnings. All is put back afterwards."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False  # eval() may do more, such as merge an adapter
        snapshot = Snapshot(model)
        undo.callback(snapshot.restore)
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
