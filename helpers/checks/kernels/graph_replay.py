"""Capture a kernel in a CUDA graph on other values, and replay it on the case's own."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
from torch import Tensor

from helpers.checks.kernels.case import Case
from helpers.checks.kernels.guards import ZEROS, Guards
from helpers.checks.kernels.kernel_refusals import is_refusal, root_cause
from helpers.checks.kernels.one_call import AFTER, Function, Passes, Result, copies, said
from helpers.checks.kernels.subject import UNSAFE, Subject
from helpers.numerics.tensors import overwrite

REPLAYS = 2  # the second shows a buffer that only the capture had cleared
T = TypeVar("T")


def try_graph(subject: Subject) -> None:
    if not subject.steady:
        return
    if not subject.case.on_gpu:
        subject.skip("graph-replay", "it needs a GPU")
        return
    if subject.found & UNSAFE:
        subject.skip("graph-replay", "a graph has no guard bands, and this kernel needs them")
        return
    experiment = "captured on other values, and replayed on these"
    try:
        with subject.step(experiment, subject.case):
            results = replays(subject.kernel, subject.case)
    except Exception as error:
        # CUDA and its libraries each have their own words for what capture does not allow.
        if isinstance(root_cause(error), RuntimeError) or is_refusal(error):
            subject.skip("graph-replay", f"it cannot be captured; {said(error)}")
        else:
            subject.add("error", experiment, said(error))
        return
    subject.log.looked_for.add("graph-replay")
    for result in results:
        subject.blame("graph-replay", experiment, subject.moves(result))


def replays(kernel: Function, case: Case) -> list[Result]:
    """What each replay gave. An error means that the kernel cannot be captured."""
    static = Guards(ZEROS).place(case.tensors)
    other = case.scaled().tensors

    def load(tensors: Mapping[str, Tensor]) -> None:
        for name, values in tensors.items():
            overwrite(static[name], values)

    def both_passes() -> dict[str, Tensor]:
        passes = Passes(kernel, case, static)
        after = {name + AFTER: static[name].clone() for name in case.inputs}
        return copies(passes.outputs) | after | passes.backward()

    torch.cuda.synchronize()
    device = next(values.device for values in static.values() if values.is_cuda)
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        load(other)
        both_passes()  # compiles, and tunes
        load(other)
        with _no_waiting():  # a clean refusal, where a failed capture would be a messy one
            both_passes()
        load(other)
        graph, made = _captured(both_passes)
        results = []
        for _ in range(REPLAYS):
            load(case.tensors)
            graph.replay()
            results.append(Result(copies(made)))
        torch.cuda.synchronize()
    return results


@contextmanager
def _no_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _captured(run: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        made = run()
    except BaseException:
        with suppress(RuntimeError):
            graph.capture_end()
        _end_generators_capture()
        raise
    graph.capture_end()
    return graph, made


def _end_generators_capture() -> None:
    """After a failed capture the random generator refuses to work, until another has ended."""
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin()
        empty.capture_end()
