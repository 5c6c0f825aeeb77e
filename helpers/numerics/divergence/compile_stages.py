"""Find the stage of `torch.compile` at which a difference appears, by recompiling less of it.

A ladder of backends gives the stage. Within it, the switches of PyTorch's `CompilerBisector` give
the pass, decomposition or lowering. The bisector's own driver is not used: it resets Dynamo, keeps
its state in files, and names no source line.
"""

import copy
import gc
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.fx import Node

from helpers.numerics.divergence.messages import Culprit
from helpers.numerics.divergence.source_line import Line, line_in_traceback
from helpers.numerics.report import noting_failure
from helpers.runtime.text import counted, some_of

Backend = Callable[..., Any]

# Each of these backends adds one stage to the one before it.
LADDER = {
    "eager": "dynamo",
    "aot_eager": "aot_autograd",
    "aot_eager_decomp_partition": "decompositions",
    "inductor": "inductor",
}
EXPLANATIONS = {
    "dynamo": "the graph that Dynamo captures already differs, with backend='eager'",
    "aot_autograd": "Dynamo's graph agrees, and differs once AOTAutograd has traced it",
    "decompositions": "AOTAutograd's graph agrees, and differs once its operators are decomposed",
    "inductor": "every stage before Inductor agrees",
    "backend": "Dynamo's graph agrees, and differs once the backend has compiled it",
}
STALE = "a fresh compilation agrees, so the cached one is stale or was built with other settings"
PASSES = ("pre_grad_passes", "joint_graph_passes", "post_grad_passes")
EMULATE_CASTS, CAST_BARRIER = "emulate_precision_casts", "low_precision_pointwise_barrier"
RANDOM_OPS = re.compile("rand|dropout|bernoulli|multinomial|normal_?$|uniform|exponential|gumbel")
NO_GRAPH_CACHE = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
NO_AUTOGRAD_CACHE = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
MAX_TRIALS = 12  # of one bisection
MAX_BUILDS = 6  # of one that builds kernels, which takes seconds each time


def find_stage(
    run_models: Callable[[], None], reproduces: Callable[[], bool], notes: list[str]
) -> Culprit | None:
    """Return the stage that makes the difference, or None if the models run no compiled code.

    Args:
        run_models: Calls each model once.
        reproduces: Compares the models again, and returns whether the difference is there.
        notes: Gets the reason if the search within a stage could not run.
    """
    convert_frame = sys.modules.get("torch._dynamo.convert_frame")
    failures: list[str] = []
    with noting_failure(failures, "recompile the models"):
        if not (convert_frame and convert_frame.input_codes.seen):
            return None
        with _force_eager() as backends:
            run_models()
            if not backends:
                return None
            if reproduces():
                return Culprit("", stage="none")
        if not reproduces():
            return Culprit("it did not reproduce, so it cannot be bisected", stage="unknown")
        return StageBisector(reproduces, backends).culprit(notes)
    return Culprit(failures[0], stage="unknown")


class Transform(NamedTuple):
    """One application of a pass, a decomposition, a lowering or an emulated cast.

    Attributes:
        nodes: For a pass, the graph's nodes before it ran.
    """

    subsystem: str
    name: str
    nodes: list[Node]
    line: Line | None = None


class Switches:
    """Answers the compiler's question whether to skip a transform, in one compilation.

    Attributes:
        bisected: The subsystems whose transforms are listed, and of which the first `enabled` run.
        disabled: Other subsystems, which are off altogether.
        erased: The nodes that each pass removed, by its index in `transforms`.
    """

    def __init__(
        self, bisected: tuple[str, ...], enabled: int | None, disabled: tuple[str, ...]
    ) -> None:
        self.bisected, self.enabled, self.disabled = bisected, enabled, disabled
        self.transforms: list[Transform] = []
        self.erased: dict[int, list[Node]] = {}

    def should_skip(self, subsystem: str, target: Any) -> bool:
        """Return whether to skip a transform. `target` is the pass, the operator or the FX node."""
        last = len(self.transforms) - 1
        if self.transforms and last not in self.erased:
            self.erased[last] = [node for node in self.transforms[last].nodes if node._erased]
        if subsystem == "lowerings" and EMULATE_CASTS in self.bisected:
            if _eager_rounds(target):
                self.transforms.append(_node_transform(EMULATE_CASTS, target))
            if self.enabled is not None and (self._is_past_limit() or not _eager_rounds(target)):
                target.meta.pop(CAST_BARRIER, None)
        if subsystem not in self.bisected:
            return subsystem in self.disabled
        if subsystem in PASSES:
            transform = Transform(subsystem, target.passname, list(target.gm.graph.nodes))
        elif subsystem == "lowerings":
            transform = _node_transform(subsystem, target)
        else:
            line = line_in_traceback(torch.fx.traceback.get_current_meta().get("stack_trace"))
            transform = Transform(subsystem, str(target.overloadpacket), [], line)
        self.transforms.append(transform)
        return self._is_past_limit()

    def _is_past_limit(self) -> bool:
        return self.enabled is not None and len(self.transforms) > self.enabled


class StageBisector:
    """Recompiles the models' compiled functions in other ways, and asks if the bug reproduces."""

    def __init__(self, reproduces: Callable[[], bool], backends: list[Backend]) -> None:
        self.reproduces = reproduces
        self.backends = {_backend_name(backend) for backend in backends}
        self.functions = _compiled_functions()
        self.has_random_ops = False
        self.last_trial = Switches((), None, ())

    def culprit(self, notes: list[str]) -> Culprit:
        """Return the stage, with its subsystem and operator where a bisection finds them."""
        stage = self._stage()
        if stage is None:
            may_use_graphs = "inductor" in self.backends and torch.cuda.is_initialized()
            if may_use_graphs and self._fails(disabled=()):
                why = "it agrees when Inductor's code runs without CUDA graphs"
                return Culprit(why, stage="inductor", subsystem="cudagraphs")
            return Culprit(STALE, stage="unknown")
        found = None
        # Not every graph compiles with a part of the compiler off.
        with noting_failure(notes, f"bisect within the stage {stage}"):
            if stage == "decompositions":
                found = self._random() or self._decomposition()
            elif stage == "inductor":
                found = self._random() or self._inductor()
        why = EXPLANATIONS[stage]
        if stage == "backend":
            why += f" ({some_of(sorted(self.backends - LADDER.keys()))})"
        if found is None:
            return Culprit(why, stage=stage)
        return found._replace(stage=stage, explanation=f"{why}; {found.explanation}")

    def _stage(self) -> str | None:
        """Return the first stage that has the bug, or None if a fresh compilation does not."""
        rungs = list(LADDER)
        top = max((rungs.index(name) for name in self.backends & LADDER.keys()), default=0)
        for backend in rungs[: top + 1]:
            if self._fails(backend):
                return LADDER[backend]
        return "backend" if self.backends - LADDER.keys() and self._fails() else None

    def _fails(
        self,
        up_to: str | None = None,
        options: Mapping[str, Any] | None = None,
        bisected: tuple[str, ...] = (),
        enabled: int | None = None,
        disabled: tuple[str, ...] = ("cudagraphs",),
    ) -> bool:
        """Return whether the bug reproduces with no backend beyond `up_to`, and these options."""
        self.last_trial = Switches(bisected, enabled, disabled)
        swap = partial(self._trial_backend, up_to, options or {})
        with _recompiled(self.functions, swap, self.last_trial):
            return self.reproduces()

    def _trial_backend(
        self, up_to: str | None, options: Mapping[str, Any], backend: Any
    ) -> Backend:
        name, rungs = _backend_name(backend), list(LADDER)
        if up_to and name not in LADDER:
            backend = torch._dynamo.lookup_backend("eager")
        elif up_to and rungs.index(up_to) < rungs.index(name):
            backend = torch._dynamo.lookup_backend(up_to)
        elif name == "inductor" and options:
            backend = copy.copy(backend)
            backend.config = {**backend.config, **options}

        def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            targets = (getattr(n.target, "__name__", str(n.target)) for n in graph.graph.nodes)
            self.has_random_ops |= any(map(RANDOM_OPS.search, targets))
            return backend(graph, inputs)

        return compile_graph

    def _random(self) -> Culprit | None:
        may_differ = self.has_random_ops and "inductor" in self.backends
        if may_differ and not self._fails(options={"fallback_random": True}):
            why = "it draws different random numbers, and agrees with fallback_random=True"
            return Culprit(why, subsystem="fallback_random")
        return None

    def _decomposition(self) -> Culprit | None:
        fails = partial(self._fails, "aot_eager_decomp_partition", bisected=("decomposition",))
        if fails(enabled=0) or not fails():
            return None
        transforms = self.last_trial.transforms
        index = _bisect(lambda n: fails(enabled=n), len(transforms), MAX_TRIALS)
        if index is None:
            return None
        _, name, _, line = transforms[index]
        why = f"the decomposition of {name} introduces the difference"
        return Culprit(why, name, line, subsystem="decomposition")

    def _inductor(self) -> Culprit | None:
        """Search Inductor. Its passes come first: without lowerings it has no kernels to build."""
        if self._fails(bisected=PASSES, disabled=("cudagraphs", "lowerings")):
            return self._pass(self.last_trial) or self._layout()
        return self._casts() or self._lowering()

    def _pass(self, all_passes: Switches) -> Culprit | None:
        fails = partial(self._fails, bisected=PASSES, disabled=("cudagraphs", "lowerings"))
        if fails(enabled=0):
            return None
        index = _bisect(lambda n: fails(enabled=n), len(all_passes.transforms), MAX_TRIALS)
        if index is None:
            return None
        subsystem, name, _, _ = all_passes.transforms[index]
        erased = [node for node in all_passes.erased.get(index, []) if _node_line(node)]
        replaced = tuple(dict.fromkeys((_node_name(node), _node_line(node)) for node in erased))
        why = f"{name}, one of its {subsystem}, introduces the difference"
        if replaced:
            why += f" by replacing {counted(len(replaced), 'operation')}"
        lines = {line for _, line in replaced}
        return Culprit(
            why,
            operation=replaced[0][0] if len(replaced) == 1 else None,
            line=lines.pop() if len(lines) == 1 else None,
            candidates=replaced if len(replaced) > 1 else (),
            subsystem=subsystem,
        )

    def _layout(self) -> Culprit | None:
        for option in ("layout_optimization", "comprehensive_padding"):
            if not self._fails(options={option: False}):
                return Culprit(f"it agrees with {option}=False", subsystem=option)
        return None

    def _casts(self) -> Culprit | None:
        """Find a rounding that fusion drops, as Inductor keeps intermediates in float32."""
        fails = partial(self._fails, options={EMULATE_CASTS: True}, bisected=(EMULATE_CASTS,))
        if fails():
            return None
        casts, why = self.last_trial.transforms, f"it agrees with {EMULATE_CASTS}=True"
        index = _bisect(lambda n: not fails(enabled=n), len(casts), MAX_BUILDS)
        if index is None or (index == 0 and not fails(enabled=0)):
            return Culprit(why, subsystem=EMULATE_CASTS)
        _, name, _, line = casts[index]
        why += f", since fused code does not round the result of {name} as eager does"
        return Culprit(why, name, line, subsystem=EMULATE_CASTS)

    def _lowering(self) -> Culprit:
        fails = partial(self._fails, bisected=("lowerings",))
        why = "it agrees when Inductor falls back to ATen's kernels"
        lowerings = self.last_trial.transforms if fails() else []
        index = _bisect(lambda n: fails(enabled=n), len(lowerings), MAX_BUILDS)
        if index is None:
            return Culprit(why, subsystem="lowerings")
        _, name, _, line = lowerings[index]
        why += f", and differs once it generates code up to {name}"
        return Culprit(why, name, line, subsystem="lowerings")


def _bisect(holds: Callable[[int], bool], count: int, max_trials: int) -> int | None:
    """Return the index of the transform that makes `holds` true, or None if there are too many.

    `holds(n)` runs the first n transforms. It must be false for 0, and true for `count`.
    """
    if not 0 < count <= 2**max_trials:
        return None
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return low


def _backend_name(backend: Backend) -> str:
    return str(getattr(backend, "compiler_name", getattr(backend, "__name__", backend)))


def _eager_rounds(node: Node) -> bool:
    """Return whether eager stores this in half precision, where fused code may keep float32."""
    dtype = getattr(node.meta.get("val"), "dtype", None)
    computes = torch.Tag.pointwise in getattr(node.target, "tags", ()) or "convert" in node.name
    is_intermediate = any(user.op != "output" for user in node.users)
    return dtype in (torch.float16, torch.bfloat16) and computes and is_intermediate


def _node_transform(subsystem: str, node: Node) -> Transform:
    return Transform(subsystem, _node_name(node), [], _node_line(node))


def _node_name(node: Node) -> str:
    """Return the operator that the model called, from before any decomposition."""
    operator = node.meta.get("original_aten") or node.target
    return str(getattr(operator, "overloadpacket", getattr(operator, "__name__", operator)))


def _node_line(node: Node) -> Line | None:
    return line_in_traceback(node.meta.get("stack_trace"))


def _compiled_functions() -> list[FunctionType]:
    """Return every function for which Dynamo holds compiled code."""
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
def _force_eager() -> Iterator[list[Backend]]:
    """Run everything eagerly, and collect the backend of each compiled function that is called."""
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
def _recompiled(
    functions: list[FunctionType], swap: Callable[[Backend], Backend], switches: Switches
) -> Iterator[None]:
    """Compile each function afresh, with the backend that `swap` returns for its own.

    Dynamo keeps compiled code on a function's code object, and gives up after a few recompiles.
    So each function gets a copy of its code for the trial, and the user's cache stays untouched.
    """
    from torch._dynamo import convert_frame, eval_frame
    from torch._inductor.compiler_bisector import CompilerBisector

    callback_from_stance = eval_frame._callback_from_stance
    callbacks: dict[Any, Any] = {}

    def reroute(callback: Any) -> Any:
        if not (usual := callback_from_stance(callback)):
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

    def disable_subsystem(backend: str, subsystem: str, debug_info: Any = None) -> bool:
        cells = getattr(debug_info, "__closure__", None)  # it closes over the pass, op or node
        return switches.should_skip(subsystem, cells[0].cell_contents if cells else None)

    with ExitStack() as undo:
        for function in functions:
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = function.__code__.replace()
        undo.enter_context(patch.object(eval_frame, "_callback_from_stance", reroute))
        undo.enter_context(patch.object(CompilerBisector, "disable_subsystem", disable_subsystem))
        # A cached graph would skip the switches, and one built with them must not be stored.
        undo.enter_context(torch._inductor.config.patch(NO_GRAPH_CACHE))
        undo.enter_context(torch._functorch.config.patch(NO_AUTOGRAD_CACHE))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield
