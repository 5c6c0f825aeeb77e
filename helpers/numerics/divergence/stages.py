"""Find the stage of `torch.compile` at which a difference appears, by compiling less and less."""

import copy
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from helpers.numerics.divergence import recompiling
from helpers.numerics.divergence.culprit import Culprit
from helpers.numerics.divergence.recompiling import Backend
from helpers.numerics.divergence.source_line import Line, line_in
from helpers.runtime.text import counted, some_of

# Each of these backends adds one stage to the one before it.
LADDER = {
    "eager": "dynamo",
    "aot_eager": "aot_autograd",
    "aot_eager_decomp_partition": "decompositions",
    "inductor": "inductor",
}
MEANINGS = {
    "dynamo": "the graph that Dynamo captures already differs, with no compiler behind it",
    "aot_autograd": "Dynamo's graph agrees, and differs once AOTAutograd has traced it",
    "decompositions": "AOTAutograd's graph agrees, and differs once its operators are decomposed",
    "inductor": "every stage before Inductor agrees",
    "backend": "Dynamo's graph agrees, and differs once the backend has compiled it",
}
STALE = "a fresh compilation agrees, so the cached one is stale or was made with other settings"
PASSES = ("pre_grad_passes", "joint_graph_passes", "post_grad_passes")
CASTS, ROUNDS = "emulate_precision_casts", "low_precision_pointwise_barrier"
RANDOM = re.compile("rand|dropout|bernoulli|multinomial|normal_?$|uniform|exponential|gumbel")
MOST_BUILDS = 6  # of one bisection that builds kernels, which takes seconds each time


class Step(NamedTuple):
    """One use of a switch: a pass, a decomposition, a lowering or a rounding."""

    subsystem: str
    name: str
    nodes: list[Node]
    line: Line | None = None


class Switches:
    """Lets the first `allowed` steps of some subsystems run, and keeps a list of them all."""

    def __init__(self, among: tuple[str, ...], allowed: int | None, off: tuple[str, ...]) -> None:
        self.among, self.allowed, self.off = among, allowed, off
        self.steps: list[Step] = []
        self.erased: dict[int, list[Node]] = {}

    def __call__(self, subsystem: str, subject: Any) -> bool:
        if self.steps and len(self.steps) - 1 not in self.erased:
            self.erased[len(self.steps) - 1] = [n for n in self.steps[-1].nodes if n._erased]
        if subsystem == "lowerings" and CASTS in self.among:
            if _is_rounded(subject):
                self.steps.append(Step(CASTS, _name_of(subject), [], _line_of(subject)))
            if self.allowed is not None and (self._is_past() or not _is_rounded(subject)):
                subject.meta.pop(ROUNDS, None)
        if subsystem not in self.among:
            return subsystem in self.off
        if subsystem in PASSES:
            self.steps.append(Step(subsystem, subject.passname, list(subject.gm.graph.nodes)))
        elif subsystem == "lowerings":
            self.steps.append(Step(subsystem, _name_of(subject), [], _line_of(subject)))
        else:
            line = line_in(torch.fx.traceback.get_current_meta().get("stack_trace"))
            self.steps.append(Step(subsystem, str(subject.overloadpacket), [], line))
        return self._is_past()

    def _is_past(self) -> bool:
        return self.allowed is not None and len(self.steps) > self.allowed


class Stages:
    """Compiles the models' compiled parts again in other ways. `shows` looks for the fault."""

    def __init__(self, shows: Callable[[], bool], backends: list[Backend]) -> None:
        self.shows, self.names = shows, {_backend_name(backend) for backend in backends}
        self.functions = recompiling.compiled_functions()
        self.is_random = False
        self.last = Switches((), None, ())

    def culprit(self) -> Culprit:
        stage = self._stage()
        if stage is None:
            if "inductor" in self.names and torch.cuda.is_initialized() and self._fails(off=()):
                why = "it agrees when Inductor's code runs without CUDA graphs"
                return Culprit(why, stage="inductor", subsystem="cudagraphs")
            return Culprit(STALE, stage="unknown")
        found = None
        with suppress(Exception):  # not every graph compiles with a part of the compiler off
            if stage in ("decompositions", "inductor"):
                found = self._random()
            if stage == "decompositions":
                found = found or self._decomposition()
            if stage == "inductor":
                found = found or self._inductor()
        meaning = MEANINGS[stage]
        if stage == "backend":
            meaning += f" ({some_of(sorted(self.names - LADDER.keys()))})"
        if found is None:
            return Culprit(meaning, stage=stage)
        return found._replace(stage=stage, explanation=f"{meaning}; {found.explanation}")

    def _stage(self) -> str | None:
        """The first stage with the fault. None if a fresh compilation does not have it."""
        top = max((list(LADDER).index(name) for name in self.names & LADDER.keys()), default=0)
        for backend in list(LADDER)[: top + 1]:
            if self._fails(backend):
                return LADDER[backend]
        return "backend" if self.names - LADDER.keys() and self._fails() else None

    def _fails(
        self,
        backend: str | None = None,
        settings: Mapping[str, Any] | None = None,
        among: tuple[str, ...] = (),
        allowed: int | None = None,
        off: tuple[str, ...] = ("cudagraphs",),
    ) -> bool:
        """Whether the fault shows when no part goes further than `backend`."""
        self.last = Switches(among, allowed, off)
        swap = partial(self._swapped, backend, settings or {})
        with recompiling.recompiled(self.functions, swap, self.last):
            return self.shows()

    def _swapped(self, furthest: str | None, settings: Mapping[str, Any], own: Any) -> Backend:
        name, rungs = _backend_name(own), list(LADDER)
        if furthest and name not in LADDER:
            own = torch._dynamo.lookup_backend("eager")
        elif furthest and rungs.index(furthest) < rungs.index(name):
            own = torch._dynamo.lookup_backend(furthest)
        elif name == "inductor" and settings:
            own = copy.copy(own)
            own.config = {**own.config, **settings}

        def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            targets = (getattr(n.target, "__name__", str(n.target)) for n in graph.graph.nodes)
            self.is_random |= any(map(RANDOM.search, targets))
            return own(graph, inputs)

        return backend

    def _first_bad(self, fails: Callable[[int], bool], count: int, most: int) -> int | None:
        """The first step with which `fails` holds, if it holds with all of them and not none."""
        if not 0 < count <= 2**most:
            return None
        good, bad = 0, count
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (good, middle) if fails(middle) else (middle, bad)
        return good

    def _random(self) -> Culprit | None:
        drawn = self.is_random and "inductor" in self.names
        if drawn and not self._fails(settings={"fallback_random": True}):
            why = "it draws other random numbers, and agrees with fallback_random=True"
            return Culprit(why, subsystem="fallback_random")
        return None

    def _decomposition(self) -> Culprit | None:
        trial = partial(self._fails, "aot_eager_decomp_partition", among=("decomposition",))
        if trial(allowed=0) or not trial():
            return None
        steps = self.last.steps
        if (index := self._first_bad(lambda n: trial(allowed=n), len(steps), 12)) is None:
            return None
        step = steps[index]
        why = f"the decomposition of {step.name} brings the difference"
        return Culprit(why, step.name, step.line, subsystem="decomposition")

    def _inductor(self) -> Culprit | None:
        """With its lowerings off, Inductor calls PyTorch's own kernels, and has none to build."""
        if self._fails(among=PASSES, off=("cudagraphs", "lowerings")):
            return self._pass() or self._layout()
        return self._casts() or self._lowering()

    def _pass(self) -> Culprit | None:
        all_on = self.last
        trial = partial(self._fails, among=PASSES, off=("cudagraphs", "lowerings"))
        if trial(allowed=0):
            return None
        if (index := self._first_bad(lambda n: trial(allowed=n), len(all_on.steps), 12)) is None:
            return None
        step = all_on.steps[index]
        gone = [node for node in all_on.erased.get(index, []) if _line_of(node)]
        replaced = tuple(dict.fromkeys((_name_of(node), _line_of(node)) for node in gone))
        why = f"the difference comes with {step.name}, one of its {step.subsystem}"
        why += f", which replaces {counted(len(replaced), 'operation')}" if replaced else ""
        lines = {line for _, line in replaced}
        return Culprit(
            why,
            operation=replaced[0][0] if len(replaced) == 1 else None,
            line=lines.pop() if len(lines) == 1 else None,
            candidates=replaced if len(replaced) > 1 else (),
            subsystem=step.subsystem,
        )

    def _layout(self) -> Culprit | None:
        for setting in ("layout_optimization", "comprehensive_padding"):
            if not self._fails(settings={setting: False}):
                return Culprit(f"it agrees with {setting}=False", subsystem=setting)
        return None

    def _casts(self) -> Culprit | None:
        """Inductor computes in float32, and does not round between the operators that it fuses."""
        trial = partial(self._fails, settings={CASTS: True}, among=(CASTS,))
        if trial():
            return None
        steps, why = self.last.steps, f"it agrees with {CASTS}=True"
        index = self._first_bad(lambda n: not trial(allowed=n), len(steps), MOST_BUILDS)
        if index is None or (index == 0 and not trial(allowed=0)):
            return Culprit(why, subsystem=CASTS)
        why += f", since fused code does not round the result of {steps[index].name} as eager does"
        return Culprit(why, steps[index].name, steps[index].line, subsystem=CASTS)

    def _lowering(self) -> Culprit:
        trial = partial(self._fails, among=("lowerings",))
        why = "it agrees when Inductor generates no kernels of its own"
        steps = self.last.steps if trial() else []
        if (index := self._first_bad(lambda n: trial(allowed=n), len(steps), MOST_BUILDS)) is None:
            return Culprit(why, subsystem="lowerings")
        why += f", and differs once it generates code up to {steps[index].name}"
        return Culprit(why, steps[index].name, steps[index].line, subsystem="lowerings")


def _backend_name(backend: Backend) -> str:
    return str(getattr(backend, "compiler_name", getattr(backend, "__name__", backend)))


def _is_rounded(node: Node) -> bool:
    """A result in half precision that eager code stores, and fused code may keep in float32."""
    dtype = getattr(node.meta.get("val"), "dtype", None)
    computes = torch.Tag.pointwise in getattr(node.target, "tags", ()) or "convert" in node.name
    read = any(user.op != "output" for user in node.users)
    return dtype in (torch.float16, torch.bfloat16) and computes and read


def _name_of(node: Node) -> str:
    """The operator that the model called, which a decomposition may have turned into this one."""
    operator = node.meta.get("original_aten") or node.target
    return str(getattr(operator, "overloadpacket", getattr(operator, "__name__", operator)))


def _line_of(node: Node) -> Line | None:
    return line_in(node.meta.get("stack_trace"))
