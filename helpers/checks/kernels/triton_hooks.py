"""Hooks into Triton: cold autotuners, and the bugs that its interpreter would hide.

The interpreter runs a launch's programs one after another, so repeats never differ. But it sees
every store, and two programs that store different values at one address would race on a GPU. A
program that loads what another stores shows when they run in the opposite order.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from jaxtyping import UInt64

from helpers.runtime import machine

INTERPRETER = "triton.runtime.interpreter"
SET_BY_TUNING = ("best_config", "configs_timings", "bench_time", "do_bench")
FP8_NAN = 0x7F
READS = ("create_masked_load", "create_atomic_rmw")
WAITS = ("create_atomic_cas", "create_atomic_load", "create_atomic_poll")
SPARE_READS = 1000


class TuningCaches:
    """The caches that autotuners see in place of their own, which are read and never written."""

    def __init__(self) -> None:
        self._cold = False
        self._caches: dict[Any, dict[Any, Any]] = {}
        self._attributes: dict[Any, dict[str, Any]] = {}

    @contextmanager
    def cold(self) -> Iterator[None]:
        """Make every autotuner tune again. Later calls get the configs that the caller's would."""
        self._caches.clear()
        self._cold = True
        try:
            yield
        finally:
            self._cold = False
            for tuner, cache in self._caches.items():
                cache.update(vars(tuner)["cache"])

    def get(self, tuner: Any) -> dict[Any, Any]:
        import triton

        own = vars(tuner)
        if tuner not in self._attributes:
            self._attributes[tuner] = {name: own[name] for name in SET_BY_TUNING if name in own}
            if triton.knobs.runtime.interpret and tuner._do_bench is None:
                own.setdefault("do_bench", _run_once)
        if tuner not in self._caches:
            self._caches[tuner] = {} if self._cold else dict(own["cache"])
        return self._caches[tuner]

    def set(self, tuner: Any, cache: dict[Any, Any]) -> None:
        vars(tuner).setdefault("cache", cache)  # an autotuner that is created during the check
        self._caches[tuner] = dict(cache)

    def restore(self) -> None:
        for tuner, attributes in self._attributes.items():
            for name in SET_BY_TUNING:
                vars(tuner).pop(name, None)
            vars(tuner).update(attributes)


@contextmanager
def private_tuning_caches() -> Iterator[TuningCaches]:
    """Swap the caches of all autotuners, however they are reached, and turn off the one on disk."""
    caches = TuningCaches()
    with ExitStack() as stack:
        if machine.has("triton"):
            from triton.runtime import Autotuner

            # A property of the class takes precedence over each instance's attribute.
            for name, stand_in in [
                ("cache", property(caches.get, caches.set)),
                ("cache_results", property(lambda tuner: False, _set_cache_results)),
            ]:
                stack.enter_context(patch.object(Autotuner, name, stand_in, create=True))
            stack.callback(caches.restore)
        yield caches


def _set_cache_results(tuner: Any, value: bool) -> None:
    vars(tuner)["cache_results"] = value


def _run_once(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """Stand in for Triton's timer, which needs a GPU. All configs tie, so the first is chosen."""
    launch()
    return [1.0] * len(quantiles)


@contextmanager
def filling_masked_loads(value: float) -> Iterator[None]:
    """Fill the masked part of each interpreted `tl.load` that has no `other`.

    Triton leaves it undefined, and the interpreter's zeros hide the bug from a sum. Integers may
    be indices, so they get 1 or 2 in place of `value`.
    """
    interpreter = sys.modules.get(INTERPRETER)
    if value == 0 or interpreter is None:
        yield
        return
    builder, semantic = interpreter.interpreter_builder, interpreter.TritonSemantic
    real_load, real_masked_load = semantic.load, builder.create_masked_load
    has_other = False

    def load(self: Any, pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_other
        has_other = other is not None  # the builder gets None for a scalar zero too
        try:
            return real_load(self, pointers, mask, other, *args, **kwargs)
        finally:
            has_other = False

    def masked_load(pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = real_masked_load(pointers, mask, other, *args, **kwargs)
        if other is None and not has_other:
            if loaded.data.dtype.kind == "f":
                filler = value
            elif loaded.dtype.is_floating():  # FP8, which NumPy holds as bytes
                filler = FP8_NAN
            else:
                filler = 2 if value < 0 else 1
            loaded.data = np.where(mask.data, loaded.data, loaded.data.dtype.type(filler))
        return loaded

    with (
        patch.object(semantic, "load", load),
        patch.object(builder, "create_masked_load", masked_load),
    ):
        yield


class StillWaiting(Exception):
    """A program keeps reading, as it does when it waits for one that has not run yet."""


class Write(NamedTuple):
    """One store or atomic update, by one program, of the elements that its mask lets through."""

    program: tuple[int, ...]
    addresses: UInt64[np.ndarray, " n"]
    bits: UInt64[np.ndarray, " n"]
    atomic: bool


class Stores:
    """The writes of the launch that is running, and the races of those that have ended.

    Attributes:
        launches: How many kernels the interpreter has run.
        most_programs: The size of the largest grid.
        reads: How many loads and atomic updates they ran.
        locks: Whether a launch was not judged, because its programs may take turns.
        races: Each race, in words.
    """

    def __init__(self) -> None:
        self.launches, self.locks, self._locked = 0, False, False
        self.most_programs = self.reads = 0
        self.races: list[str] = []
        self._writes: list[Write] = []

    def write(self, program: Any, pointers: Any, values: Any, mask: Any, atomic: bool) -> None:
        addresses, data, live = np.broadcast_arrays(pointers.data, values.data, mask.data)
        live = live.astype(bool)
        bits = np.ascontiguousarray(data[live]).view(f"u{data.itemsize}").astype(np.uint64)
        self._writes.append(Write(program, addresses[live].astype(np.uint64), bits, atomic))

    def make_last_atomic(self) -> None:
        self._writes[-1] = self._writes[-1]._replace(atomic=True)

    def read(self, *arguments: Any) -> None:
        self.reads += 1

    def lock(self, *arguments: Any) -> None:
        self.locks = self._locked = True

    def end_launch(self) -> None:
        writes, locked = self._writes, self._locked
        self._writes, self._locked = [], False
        if writes and not locked and (pair := _first_conflict(writes)):
            self.races.append("program {} stores a value that program {} changes".format(*pair))


@contextmanager
def watching_stores() -> Iterator[Stores]:
    """Record every interpreted store. The races are complete once the context has ended."""
    stores = Stores()
    if (builder := _builder()) is None:
        yield stores
        return

    def launch(*grid: int) -> None:
        stores.end_launch()
        stores.launches += 1
        stores.most_programs = max(stores.most_programs, math.prod(grid))

    def store(pointers: Any, values: Any, mask: Any, *options: Any) -> None:
        stores.write(builder.grid_idx, pointers, values, mask, False)

    def update(operation: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> None:
        if "XCHG" in str(operation):
            stores.lock()
        stores.write(builder.grid_idx, pointers, values, mask, True)

    def atomic_store(real: Callable[..., Any], *arguments: Any) -> None:
        real(*arguments)  # which the interpreter carries out as a plain store
        stores.make_last_atomic()

    notes: list[tuple[str, Callable[..., None]]] = [
        ("set_grid_dim", launch),
        ("create_masked_store", store),
        ("create_atomic_rmw", update),
    ]
    with ExitStack() as patches:
        for method, note in notes:
            _before(patches, builder, method, note)
        for method in READS:
            _before(patches, builder, method, stores.read)
        for method in WAITS:
            _before(patches, builder, method, stores.lock)
        if real := getattr(builder, "create_atomic_store", None):  # from Triton 3.9 on
            marked = partial(atomic_store, real)
            patches.enter_context(patch.object(builder, "create_atomic_store", marked))
        yield stores
    stores.end_launch()


@contextmanager
def programs_reversed(usual_reads: int) -> Iterator[None]:
    """Run each launch's programs last to first. Far more reads than usual raise `StillWaiting`."""
    builder, reads_left = _builder(), 2 * usual_reads + SPARE_READS
    set_program = builder.set_grid_idx

    def set_opposite(*program: int) -> None:
        set_program(*(size - 1 - at for size, at in zip(builder.grid_dim, program, strict=True)))

    def read(*arguments: Any) -> None:
        nonlocal reads_left
        reads_left -= 1
        if reads_left < 0:
            raise StillWaiting

    with ExitStack() as patches:
        patches.enter_context(patch.object(builder, "set_grid_idx", set_opposite))
        for method in READS:
            _before(patches, builder, method, read)
        yield


def _builder() -> Any:
    return getattr(sys.modules.get(INTERPRETER), "interpreter_builder", None)


def _before(patches: ExitStack, builder: Any, method: str, note: Callable[..., None]) -> None:
    """Call `note` before a method of the interpreter's, if this release of Triton has it."""
    if (real := getattr(builder, method, None)) is None:
        return

    def noted(*args: Any, **kwargs: Any) -> Any:
        note(*args)
        return real(*args, **kwargs)

    patches.enter_context(patch.object(builder, method, noted))


def _first_conflict(writes: list[Write]) -> tuple[Any, Any] | None:
    """Return two programs, of which the second changes what the first stored with no atomic."""
    numbers = {write.program: number for number, write in enumerate(writes)}
    counts = [len(write.addresses) for write in writes]
    owner = np.repeat([numbers[write.program] for write in writes], counts)
    atomic = np.repeat([write.atomic for write in writes], counts)
    address = np.concatenate([write.addresses for write in writes])
    bits = np.concatenate([write.bits for write in writes])
    if not len(address):
        return None
    order = np.argsort(address, kind="stable")
    owner, atomic, address, bits = owner[order], atomic[order], address[order], bits[order]
    # One entry for each program's writes to each address: its last value, and if any was plain.
    last = np.append((address[1:] != address[:-1]) | (owner[1:] != owner[:-1]), True)
    plain = np.diff(np.cumsum(~atomic)[last], prepend=0) > 0
    owner, atomic, address, bits = owner[last], atomic[last], address[last], bits[last]
    changes = atomic[1:] | (bits[1:] != bits[:-1])
    clashes = np.flatnonzero((address[1:] == address[:-1]) & plain[:-1] & changes)
    if not len(clashes):
        return None
    return writes[owner[clashes[0]]].program, writes[owner[clashes[0] + 1]].program
