"""Run a model once, and keep what each module was given and what it made."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from helpers.numerics.nested import map_tensors, tensors_in


class Call(NamedTuple):
    """One call of a module, counted from 0, on the way forward or backward."""

    module: str
    number: int
    backward: bool = False


Select = Callable[[Tensor], Tensor]
Patch = Callable[[Call, str, Tensor], Tensor]
Values = dict[Call, dict[str, Tensor]]


class Run(NamedTuple):
    """A model with its arguments. With a `loss`, the run goes backward too."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    select: Select | None
    loss: Callable[[Any], Tensor] | None

    def copied(self, only_from: "Run | None" = None) -> "Run":
        """The run with copies of its arguments, or only of those that it shares with another.

        A model changes some of the objects that it is given: it adds to a cache, for one.
        """
        shared = only_from and {*map(id, only_from.args), *map(id, only_from.kwargs.values())}

        def twin(argument: Any) -> Any:
            if not isinstance(argument, Tensor) and (shared is None or id(argument) in shared):
                with suppress(Exception):  # not everything can be copied
                    return copy.deepcopy(map_tensors(lambda _, values: values.detach(), argument))
            return argument

        kwargs = {name: twin(value) for name, value in self.kwargs.items()}
        return self._replace(args=tuple(map(twin, self.args)), kwargs=kwargs)


class Trace:
    """Copies, on the CPU, taken before any later step can change them in place.

    Going forward, a call is given its inputs and makes its outputs. Going backward, it is given
    its outputs' gradients, and makes those of its inputs and parameters. `patch` may replace
    what a call made before the rest of the model sees it.

    Attributes:
        given: What each call was given, by path.
        made: What each call made, by path, in the order in which the calls finish.
        caller: The call inside which each call ran. The outermost has None.
    """

    def __init__(self, run: Run, patch: Patch | None = None) -> None:
        self.given: Values = defaultdict(dict)
        self.made: Values = defaultdict(dict)
        self.caller: dict[Call, Call | None] = {}
        self._run, self._patch = run, patch
        self._counts: Counter[str] = Counter()
        self._open: list[tuple[Call, dict[Tensor, Tensor]]] = []
        self._leaves: list[Tensor] = []
        # Every run starts from the same random state, so dropout drops the same values.
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices), torch.set_grad_enabled(run.loss is not None):
            result = self._forward()
            if run.loss:
                self._backward(run.loss(result))

    def _forward(self) -> Any:
        args, kwargs = map_tensors(self._fresh, (self._run.args, self._run.kwargs))
        with ExitStack() as hooks:
            for name, module in self._run.model.named_modules():
                enter, leave = partial(self._enter, name), partial(self._leave, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
            return self._run.model(*args, **kwargs)

    def _fresh(self, path: str, values: Tensor) -> Tensor:
        values = values.detach()
        if self._run.loss and values.is_floating_point():
            self._leaves.append(values.requires_grad_())
        return values.clone()

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        call = Call(name, self._counts[name])
        self._counts[name] += 1
        self.caller[call] = self._open[-1][0] if self._open else None
        stand_ins: dict[Tensor, Tensor] = {}
        self._open.append((call, stand_ins))

        def receive(path: str, values: Tensor) -> Tensor:
            self._keep_given(call, path, values)
            if not (self._run.loss and values.requires_grad):
                return values
            if values not in stand_ins:  # so that the gradient is this call's share alone
                stand_ins[values] = values.clone()
                back = call._replace(backward=True)
                stand_ins[values].register_hook(partial(self._keep_made, back, f"input{path}"))
            return stand_ins[values]

        return map_tensors(receive, args), map_tensors(receive, kwargs)

    def _leave(self, name: str, module: nn.Module, args: Any, result: Any) -> Any:
        while (entry := self._open.pop())[0].module != name:
            pass  # a call that raised an error, which its caller caught
        call, stand_ins = entry
        result = map_tensors(partial(self._keep_made, call), result)
        watched = dict(tensors_in(result)) if self._run.loss else {}
        for number, (original, stand_in) in enumerate(stand_ins.items()):
            if stand_in._version:  # changed in place, so it is an output too
                watched[f"changed input {number}"] = original.copy_(stand_in)
        for path, values in watched.items():
            if values.grad_fn:
                values.register_hook(partial(self._keep_given, call._replace(backward=True), path))
        return result

    def _backward(self, loss: Tensor) -> None:
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise ValueError("the loss must be one number that depends on a parameter or an input")
        owners = self._owners()
        # Unlike backward(), this leaves each parameter's .grad as it was.
        gradients = torch.autograd.grad(loss, [*owners, *self._leaves], allow_unused=True)
        for (call, path), gradient in zip(owners.values(), gradients, strict=False):
            if gradient is not None:
                self.made[call._replace(backward=True)][path] = gradient.to_dense().cpu()
        for call, caller in reversed(list(self.caller.items())):  # last to start, first to finish
            back = call._replace(backward=True)
            self.caller[back] = caller and caller._replace(backward=True)
            self.made[back] = self.made.pop(back, {})

    def _owners(self) -> dict[Tensor, tuple[Call, str]]:
        """Each parameter's place: the earliest call of the nearest module that was called."""
        order = {call: place for place, call in enumerate(self.caller)}
        places = []
        for name, parameter in self._run.model.named_parameters(remove_duplicate=False):
            owner = name.rpartition(".")[0]
            while Call(owner, 0) not in order:
                owner = owner.rpartition(".")[0]
            if parameter.requires_grad:
                places.append((parameter, Call(owner, 0), name.removeprefix(owner).lstrip(".")))
        places.sort(key=lambda place: -order[place[1]])
        return {parameter: (call, path) for parameter, call, path in places}

    def _keep_given(self, call: Call, path: str, values: Tensor | None) -> None:
        with suppress(Exception):  # `select` is written for outputs, and may not fit this
            self.given[call][path] = self._kept(values)

    def _keep_made(self, call: Call, path: str, values: Any) -> Any:
        if values is None:  # a gradient that is not defined
            return None
        self.made[call][path] = self._kept(values)
        return self._patch(call, path, values) if self._patch else values

    def _kept(self, values: Any) -> Tensor:
        select = self._run.select
        return (select(values) if select else values).detach().to("cpu", copy=True)
