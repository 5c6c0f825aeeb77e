"""Run compiled code through another backend for a while, and leave its own caches untouched.

Dynamo keeps what it has compiled on each function's code object, and gives up on a function after
a few versions. So the functions get copies of their code for the trial, and the originals back.
"""

import gc
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch

Backend = Callable[..., Any]
Switch = Callable[[str, Any], bool]
GRAPH_CACHES = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
AUTOGRAD_CACHES = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}


def anything_compiled() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return bool(frames and frames.input_codes.seen)


def compiled_functions() -> list[FunctionType]:
    """Every function for which Dynamo holds compiled code."""
    from torch._dynamo import convert_frame, eval_frame

    alive = (reference() for reference in convert_frame.input_codes.seen)
    codes = {id(c): c for c in alive if c and eval_frame._debug_get_cache_entry_list(c)}
    frozen = gc.get_freeze_count()  # servers call gc.freeze(), which hides their functions
    gc.unfreeze()
    holders = gc.get_referrers(*codes.values()) if codes else []
    if frozen:
        gc.freeze()
    return [f for f in holders if type(f) is FunctionType and id(f.__code__) in codes]


@contextmanager
def uncompiled() -> Iterator[list[Backend]]:
    """Run everything eagerly, and collect the backend of each compiled part that is called."""
    from torch._dynamo import eval_frame

    backends: list[Backend] = []

    def note(callback: Any) -> None:
        if callback:
            backends.append(eval_frame.innermost_backend(callback))

    with (
        torch.compiler.set_stance("force_eager"),
        patch.object(eval_frame, "_callback_from_stance", note),
    ):
        yield backends


@contextmanager
def recompiled(
    functions: list[FunctionType], swap: Callable[[Backend], Backend], is_off: Switch
) -> Iterator[None]:
    """Compile each part afresh, by the backend that `swap` gives for its own.

    PyTorch's compiler bisector has a switch at each pass, decomposition and lowering. `is_off` is
    asked at each, with the subsystem's name and the pass, operator or node. The bisector's own
    driver is not used, since it needs Dynamo's caches emptied and keeps its state in files.
    """
    from torch._dynamo import convert_frame, eval_frame
    from torch._inductor.compiler_bisector import CompilerBisector

    callbacks: dict[Any, Any] = {}

    def reroute(callback: Any) -> Any:
        if not (usual := as_usual(callback)):
            return usual
        if callback not in callbacks:
            backend = eval_frame.get_compiler_fn(swap(eval_frame.innermost_backend(callback)))
            hooks, converter = callback.hooks, callback._torchdynamo_orig_backend
            if isinstance(converter, convert_frame.ConvertFrameAssert):  # fullgraph=True
                converter = convert_frame.convert_frame_assert(backend)
            else:
                converter = convert_frame.convert_frame(backend, hooks)
            callbacks[callback] = convert_frame.catch_errors_wrapper(converter, hooks)
        return callbacks[callback]

    def switch(backend: str, subsystem: str, describe: Any = None) -> bool:
        cells = getattr(describe, "__closure__", None)  # it describes one thing, which we want
        return is_off(subsystem, cells[0].cell_contents if cells else None)

    as_usual = eval_frame._callback_from_stance
    with ExitStack() as undo:
        for function in functions:
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = function.__code__.replace()
        undo.enter_context(patch.object(eval_frame, "_callback_from_stance", reroute))
        undo.enter_context(patch.object(CompilerBisector, "disable_subsystem", switch))
        # A cached graph would skip the switches, and one built with them must not be stored.
        undo.enter_context(torch._inductor.config.patch(GRAPH_CACHES))
        undo.enter_context(torch._functorch.config.patch(AUTOGRAD_CACHES))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield
