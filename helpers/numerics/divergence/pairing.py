"""Decide which tensor of model B is to be compared with each tensor of model A."""

from collections.abc import Mapping

from torch import Tensor

from helpers.numerics.divergence.likeness import alike, are_alike, kind_of, matched
from helpers.numerics.divergence.renaming import renaming, without_adapter
from helpers.numerics.divergence.tracing import MODEL, Call, Place, Trace


class Pairing:
    """Calls are paired by name, and those that are left over by the values that they make.

    Attributes:
        calls: B's call for each of A's, going forward.
        places: B's place for each of A's tensors.
        by_value: A's calls that were paired by their values.
        turned: A's gradients of weights that B stores transposed.
        rename: Gives B's name for a module of A.
    """

    def __init__(self, a: Trace, b: Trace, names: Mapping[str, str], same_inputs: bool) -> None:
        self.a, self.b, self.same_inputs = a, b, same_inputs
        self.calls: dict[Call, Call] = {}
        self.places: dict[Place, Place] = {}
        self.turned: set[Place] = set()
        self.rename = renaming(a.modules, b.modules, names)
        taken = set()
        for call in forward_calls(a):
            twin = call._replace(module=self.rename(call.module))
            if twin in b.caller and twin not in taken:
                taken.add(twin)
                self.add(call, twin)
        ours, theirs = (
            {call: main for call in calls if (main := main_output(trace, call)) is not None}
            for trace, calls in zip((a, b), self.left_over(), strict=True)
        )
        self.by_value = alike(ours, theirs)
        for call, twin in self.by_value.items():
            self.add(call, twin, by_name=False)
        self._pair_parameters()

    def left_over(self) -> tuple[list[Call], list[Call]]:
        taken = set(self.calls.values())
        ours = [call for call in forward_calls(self.a) if call not in self.calls]
        return ours, [call for call in forward_calls(self.b) if call not in taken]

    def add(self, call: Call, twin: Call, by_name: bool = True) -> None:
        """Pair two calls, their outputs and the gradients of their inputs."""
        self.calls[call] = twin
        ours, theirs = self.a.made[call], self.b.made[twin]
        if call == MODEL:
            ours, theirs = self._results()
        for path, other in matched(ours, theirs, by_name).items():
            self.places[call, path] = twin, other
        back, twin_back = call.going(True), twin.going(True)
        for path, other in self.inputs(call).items():
            path, other = f"input{path}", f"input{other}"
            if path in self.a.made.get(back, ()) and other in self.b.made.get(twin_back, ()):
                self.places[back, path] = twin_back, other

    def inputs(self, call: Call) -> dict[str, str]:
        """B's path for each tensor that a call of A was given, where the two are comparable."""
        if (twin := self.calls.get(call.going(False))) is None:
            return {}
        ours, theirs = self.a.given[call], self.b.given[twin.going(call.backward)]
        if call.backward:  # the gradients of the outputs
            outputs = {path: self.places.get((call.going(False), path)) for path in ours}
            paths = {path: place[1] if place else path for path, place in outputs.items()}
        else:
            paths = alike(ours, theirs, prefer_same_key=True)
            free = theirs.keys() - paths.values()
            paths |= {path: path for path in ours if path not in paths and path in free}
        return {
            p: q for p, q in paths.items() if q in theirs and kind_of(ours[p]) == kind_of(theirs[q])
        }

    def paired_caller(self, call: Call) -> Call | None:
        """The nearest call of A around this one that has a counterpart."""
        caller = self.a.caller[call]
        while caller and caller.going(False) not in self.calls:
            caller = self.a.caller[caller]
        return caller

    def from_b(self, trace: Trace, place: Place) -> Tensor | None:
        """The counterpart of A's tensor, in any trace of model B."""
        call, path = self.places[place]
        values = trace.made.get(call, {}).get(path)
        return values.T if values is not None and place in self.turned else values

    def _results(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The models' own results. Caches are paired here, if they are built and filled alike."""
        a, b = self.a, self.b
        for path in a.kept_inside & b.kept_inside if self.same_inputs else ():
            if a.made[MODEL][path].shape == b.made[MODEL][path].shape:
                self.places[MODEL, path] = MODEL, path
        ours, theirs = (
            {path: x for path, x in trace.made[MODEL].items() if path not in trace.kept_inside}
            for trace in (a, b)
        )
        return (ours, theirs) if ours or theirs else (a.made[MODEL], b.made[MODEL])

    def _pair_parameters(self) -> None:
        ours = {without_adapter(name): entry for name, entry in self.a.parameters.items()}
        theirs = {without_adapter(name): entry for name, entry in self.b.parameters.items()}
        pairs = {}
        for name in ours:
            module, _, own = name.rpartition(".")
            renamed = f"{self.rename(module)}.{own}".lstrip(".")
            if twin := next((n for n in (renamed, self.rename(name)) if n in theirs), None):
                pairs[name] = twin
        for call, other in self.by_value.items():  # their weights, if those are the same too
            mine, others = (
                {name: x for name, (x, place) in side.items() if place[0] == owner.going(True)}
                for side, owner in ((ours, call), (theirs, other))
            )
            turned = {name: x.T for name, x in others.items() if x.ndim == 2}
            pairs = alike(mine, turned) | alike(mine, others) | pairs
        for name, twin in pairs.items():
            (weight, place), (other_weight, other_place) = ours[name], theirs[twin]
            if place not in self.places and place[1] in self.a.made[place[0]]:
                self.places[place] = other_place
                if _is_transpose(weight, other_weight):
                    self.turned.add(place)


def forward_calls(trace: Trace) -> list[Call]:
    """In the order in which they finish."""
    return [call for call in trace.made if not call.backward]


def main_output(trace: Trace, call: Call) -> Tensor | None:
    return max(trace.made[call].values(), key=lambda values: values.numel(), default=None)


def _is_transpose(ours: Tensor, theirs: Tensor) -> bool:
    if not ours.ndim == theirs.ndim == 2 or ours.shape != theirs.T.shape:
        return False
    corners = ours[:64, :64], theirs[:64, :64], theirs.T[:64, :64]
    return ours.shape != theirs.shape or (not are_alike(*corners[:2]) and are_alike(*corners[::2]))
