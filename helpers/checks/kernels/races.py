"""Find races under Triton's interpreter, which runs a kernel's programs one after another.

Repeats never differ there. But two programs that store different values at one address would race
on a GPU, and the interpreter sees every store.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from jaxtyping import UInt64

INTERPRETER = "triton.runtime.interpreter"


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
        locks: Whether a launch was not judged, because its programs may take turns.
        races: Each race, in words.
    """

    def __init__(self) -> None:
        self.launches, self.locks, self._locked = 0, False, False
        self.races: list[str] = []
        self._writes: list[Write] = []

    def write(self, program: Any, pointers: Any, values: Any, mask: Any, atomic: bool) -> None:
        addresses, data, live = np.broadcast_arrays(pointers.data, values.data, mask.data)
        live = live.astype(bool)
        bits = np.ascontiguousarray(data[live]).view(f"u{data.itemsize}").astype(np.uint64)
        self._writes.append(Write(program, addresses[live].astype(np.uint64), bits, atomic))

    def lock(self) -> None:
        self.locks = self._locked = True

    def end_launch(self) -> None:
        writes, locked = self._writes, self._locked
        self._writes, self._locked = [], False
        if writes and not locked and (pair := _first_conflict(writes)):
            self.races.append("program {} stores a value that program {} changes".format(*pair))


@contextmanager
def watching_stores() -> Iterator[Stores]:
    """The races are complete once the context has ended. Without the interpreter there are none."""
    stores = Stores()
    builder: Any = getattr(sys.modules.get(INTERPRETER), "interpreter_builder", None)

    def launch(*grid: int) -> None:
        stores.end_launch()
        stores.launches += 1

    def update(operation: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> None:
        if "XCHG" in str(operation):
            stores.lock()
        stores.write(builder.grid_idx, pointers, values, mask, True)

    def before(method: str, note: Any) -> Any:
        real = getattr(builder, method)
        return patch.object(builder, method, lambda *a, **k: (note(*a), real(*a, **k))[1])

    notes = {
        "set_grid_dim": launch,
        "create_masked_store": lambda *a: stores.write(builder.grid_idx, a[0], a[1], a[2], False),
        "create_atomic_rmw": update,
        "create_atomic_cas": lambda *a: stores.lock(),
    }
    with ExitStack() as patches:
        for method, note in notes.items() if all(hasattr(builder, m) for m in notes) else ():
            patches.enter_context(before(method, note))
        yield stores
    stores.end_launch()


def _first_conflict(writes: list[Write]) -> tuple[Any, Any] | None:
    """Two programs, of which the second changes what the first has stored with no atomic."""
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
