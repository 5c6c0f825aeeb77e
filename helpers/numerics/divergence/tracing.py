"""Run a model once, and keep what each module was given and what it made.

Without a patch, the hooks only read: each module gets the very tensors that it would have got.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from helpers.numerics import wrappers
from helpers.numerics.comparison import compare
from helpers.numerics.divergence import gradient_shares as shares
from helpers.numerics.model_run import Run
from helpers.numerics.nested import is_numeric, leaves, map_tensors, tensors_in
from helpers.numerics.tensors import as_dense, is_inexact, is_plain, overwrite


class Call(NamedTuple):
    """One call of a module, counted from 0, on the way forward or backward."""

    module: str
    number: int
    backward: bool = False

    def going(self, backward: bool) -> "Call":
        return self._replace(backward=backward)


Place = tuple[Call, str]
Patch = Callable[[Call, str, Tensor], Tensor]
Values = dict[Call, dict[str, Tensor]]
MODEL = Call("", 0)
MASK = -9e3


class _Input(NamedTuple):
    """An input as a call got it."""

    values: Tensor
    version: int
    edge: shares.Edge | None


class Trace:
    """Copies, on the CPU, taken before any later step can change them in place.

    Going forward, a call is given its inputs and makes its outputs. Going backward, it is given
    its outputs' gradients, and makes those of its inputs and parameters. `patch` may replace
    what a call made before the rest of the model sees it.

    Attributes:
        run: Makes the same run again.
        modules: The plain name of every module, whether or not it was called.
        has_gradients: Whether the run went backward too.
        given: What each call was given, by path.
        made: What each call made, by path, in the order in which the calls finish.
        caller: The call inside which each call ran. The outermost has None.
        dtypes: Those of each call's parameters and autocast, and of its submodules'.
        parameters: Each parameter by its plain name, with the place of its gradient.
        absent: The places where a gradient was due and none came. They hold zeros.
        kept_inside: The paths of the model's result that lie inside an object, such as a cache.
        overwrote: The inputs that a call changed in place, each with whether autograd knew.
    """

    def __init__(self, run: Run, patch: Patch | None = None) -> None:
        self.modules = set(wrappers.plain_names(run.model).values())
        self.has_gradients = run.loss is not None
        self.given: Values = defaultdict(dict)
        self.made: Values = defaultdict(dict)
        self.caller: dict[Call, Call | None] = {}
        self.dtypes: dict[Call, set[torch.dtype]] = {}
        self.parameters: dict[str, tuple[Tensor, Place]] = {}
        self.absent: set[Place] = set()
        self.kept_inside: set[str] = set()
        self.overwrote: dict[Place, bool] = {}
        self.run, self._patch = run.repeatable(), patch
        self._counts: Counter[str] = Counter()
        self._open: list[tuple[Call, int, dict[str, _Input]]] = []
        self._due: list[tuple[Place, shares.Edge, range]] = []
        self._leaves: dict[shares.Edge, Tensor] = {}
        self._weights = {p.untyped_storage() for p in run.model.parameters() if is_plain(p)}
        with run.from_start() as fresh, ExitStack() as self._undo:
            if run.opened:
                self._undo.enter_context(wrappers.opened(run.model))
            result = self._forward(fresh)
            if run.loss:
                self._backward(run.loss(result))
        self._due, self._leaves = [], {}

    def _forward(self, run: Run) -> Any:
        args, kwargs = self._differentiable(run.inputs())
        with ExitStack() as hooks:
            for name, module in wrappers.watchable(run.model, run.opened).items():
                enter, leave = partial(self._enter, name), partial(self._leave, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
            self._enter("", run.model, args, kwargs)
            result = self._leave("", run.model, args, run.model(*args, **kwargs))
        for _, path, value in leaves(result) if run.select is None else ():
            if path not in self.made[MODEL] and is_numeric(value):
                self.made[MODEL][path] = self._kept(as_dense(value))
                if isinstance(value, Tensor):
                    self.kept_inside.add(path)
        return result

    def _differentiable(self, inputs: tuple[Any, Any]) -> tuple[Any, Any]:
        attached: dict[int, Tensor] = {}

        def attach(path: str, values: Tensor) -> Tensor:
            values = self._patched(MODEL, f"given{path}", values)
            if not (self.run.loss and is_inexact(values.dtype)) or path in self.run.constants:
                return values
            if id(values) not in attached and not _is_mask(values):
                leaf, attached[id(values)] = shares.differentiable(values)
                self._leaves[shares.edge_of(attached[id(values)])] = leaf
            return attached.get(id(values), values)

        return map_tensors(attach, inputs[0]), map_tensors(attach, inputs[1])

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = Call(name, self._counts[name])
        self._counts[name] += 1
        self.caller[call] = self._open[-1][0] if self._open else None
        self.dtypes[call] = {parameter.dtype for parameter in module.parameters()}
        inputs = {}
        for path, values in (*tensors_in(args), *tensors_in(kwargs)):
            self._keep_given(call, path, values)
            if torch.is_autocast_enabled(values.device.type):
                self.dtypes[call].add(torch.get_autocast_dtype(values.device.type))
            tracked = values.requires_grad and torch.is_grad_enabled()
            edge = shares.edge_of(values) if tracked else None
            inputs[path] = _Input(values, _version(values), edge)
        self._open.append((call, shares.next_number(), inputs))

    def _leave(self, name: str, module: nn.Module, args: Any, result: Any) -> Any:
        while (entry := self._open.pop())[0].module != name:
            pass  # a call that raised an error, which its caller caught
        call, start, inputs = entry
        if not self._patch:
            self._note_overwritten(call, inputs)
        self.made.setdefault(call, {})
        result = map_tensors(partial(self._keep_output, call), result)
        if self.run.loss:
            self._expect_gradients(call, inputs, result, range(start, shares.next_number()))
        return result

    def _note_overwritten(self, call: Call, inputs: dict[str, _Input]) -> None:
        for path, (values, version, _) in inputs.items():
            with suppress(Exception):  # `select` is written for outputs, and may not fit this
                if not compare(self._selected(values), self.given[call][path]).equal:
                    self.overwrote[call, path] = _version(values) != version

    def _expect_gradients(
        self, call: Call, inputs: dict[str, _Input], result: Any, nodes: range
    ) -> None:
        back, watched = call.going(True), dict(tensors_in(result))
        passed_on = {shares.edge_of(values) for values in watched.values() if values.requires_grad}
        for path, (values, version, edge) in inputs.items():
            changed = _version(values) != version
            if changed:  # so it is an output too
                watched[f"changed input{path}"] = values
            # A view that is changed in place sends its gradient through its base instead.
            if edge and edge not in passed_on and not (changed and values._is_view()):
                passed_on.add(edge)
                self._due.append(((back, f"input{path}"), edge, nodes))
        for path, values in watched.items():
            if values.grad_fn:
                hook = values.register_hook(partial(self._keep_given, back, path))
                self._undo.callback(hook.remove)

    def _backward(self, loss: Tensor) -> None:
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise ValueError("the loss must be one number that depends on a parameter or an input")
        readers = shares.readers_below(loss)
        for place, edge, nodes in self._due:
            if place[0] == MODEL.going(True) and edge in self._leaves:
                # What really arrives: a share may be overwritten while it waits for the others.
                self._leaves[edge].register_hook(partial(self._keep_gradient, *place))
                continue
            ours = [(n, slot) for n, slot in readers[edge] if n._sequence_nr() in nodes]
            share = shares.Share(ours, partial(self._keep_gradient, *place), bool(self._patch))
            for hook in share.hooks:
                self._undo.callback(hook.remove)
        self._find_parameters()
        trained = {p: place for p, place in self.parameters.values() if p.requires_grad}
        if loss.requires_grad and (trained or self._leaves):
            # Unlike backward(), this leaves each parameter's .grad as it was.
            found = torch.autograd.grad(loss, [*trained, *self._leaves.values()], allow_unused=True)
            for (call, path), gradient in zip(trained.values(), found, strict=False):
                if gradient is not None:
                    self.made[call][path] = as_dense(gradient).cpu()
        for (call, path), _, _ in self._due:
            self._note_if_absent(call, path, self.given[call.going(False)].get(path[5:]))
        for parameter, place in self.parameters.values():
            self._note_if_absent(*place, parameter)
        for call, caller in reversed(list(self.caller.items())):  # last to start, first to finish
            self.caller[call.going(True)] = caller and caller.going(True)
            self.made[call.going(True)] = self.made.pop(call.going(True), {})

    def _note_if_absent(self, call: Call, path: str, like: Tensor | None) -> None:
        if path not in self.made[call] and like is not None and is_inexact(like.dtype):
            self.made[call][path] = torch.zeros((), dtype=like.dtype).expand(like.shape)
            self.absent.add((call, path))

    def _find_parameters(self) -> None:
        """Each parameter's place: the earliest call of the nearest module that was called."""
        order = {call: place for place, call in enumerate(self.caller)}
        names, owners = wrappers.plain_names(self.run.model), {}
        for name, parameter in self.run.model.named_parameters(remove_duplicate=False):
            module, _, own = name.rpartition(".")
            name, owner = f"{names[module]}.{own}".lstrip("."), names[module]
            while Call(owner, 0) not in order:
                owner = owner.rpartition(".")[0]
            owners[name] = parameter, Call(owner, 0)
        places: dict[Tensor, Place] = {}
        for name, (parameter, call) in sorted(owners.items(), key=lambda one: order[one[1][1]]):
            path = name.removeprefix(call.module).lstrip(".")
            self.parameters[name] = (
                parameter,
                places.setdefault(parameter, (call.going(True), path)),
            )

    def _keep_given(self, call: Call, path: str, values: Tensor | None) -> None:
        with suppress(Exception):  # `select` is written for outputs, and may not fit this
            self.given[call][path] = self._kept(values)

    def _keep_output(self, call: Call, path: str, values: Tensor) -> Tensor:
        self.made[call][path] = self._kept(values)
        return self._patched(call, path, values)

    def _keep_gradient(self, call: Call, path: str, values: Tensor) -> Tensor:
        with suppress(Exception):
            self.made[call][path] = self._kept(values)
        return self._patch(call, path, values) if self._patch else values

    def _patched(self, call: Call, path: str, values: Tensor) -> Tensor:
        """Patch in place if that is safe, which keeps the strides and what shares the memory."""
        new = self._patch(call, path, values) if self._patch and not values.is_nested else values
        if new is values or not is_plain(values) or values.untyped_storage() in self._weights:
            return new
        self._undo.callback(overwrite, values.detach(), values.detach().to("cpu", copy=True))
        overwrite(values, new.detach())
        return values

    def _selected(self, values: Any) -> Tensor:
        values = as_dense(values)
        return self.run.select(values) if self.run.select else values

    def _kept(self, values: Any) -> Tensor:
        return self._selected(values).to("cpu", copy=True)


def _version(values: Tensor) -> int:
    return 0 if values.is_inference() else values._version


def _is_mask(values: Tensor) -> bool:
    """Zeros and huge negative numbers. Fused attention takes that as a constant."""
    if values.is_complex():
        return False
    wide = as_dense(values).float()
    return bool((wide <= MASK).any() and ((wide == 0) | (wide <= MASK)).all())
