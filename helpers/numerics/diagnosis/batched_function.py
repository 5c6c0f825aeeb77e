"""The function under diagnosis, wrapped so that one experiment cannot disturb another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from helpers.numerics.comparison import as_tensor

Request = Shaped[Tensor, "tokens ..."]
Batch = list[Request]


class CannotRun(Exception):
    """An experiment does not apply, or the function refused its input. The message says why."""


class Subject:
    """Calls `run` on copies, keeps copies of what it returns, and makes varied requests."""

    def __init__(self, run: Callable[[list[Any]], Any], requests: Sequence[Any]) -> None:
        if len(requests) == 0:
            raise ValueError("there are no requests to diagnose")
        self.run = run
        self.requests = [as_tensor(request).clone() for request in requests]
        for index, request in enumerate(self.requests):
            if request.ndim == 0 or len(request) == 0:
                raise ValueError(f"request {index} has no tokens; they go on the first axis")
        self.kind = type(requests[0])
        self.floats = all(request.is_floating_point() for request in self.requests)
        self.generator = torch.Generator().manual_seed(0)
        self.baseline = self.call(self.requests)

    def as_given(self, request: Request) -> Any:
        """A copy of the request, in the type that the caller used."""
        if issubclass(self.kind, Tensor):
            return request.clone()
        return request.numpy().copy() if issubclass(self.kind, np.ndarray) else request.tolist()

    def call(self, batch: Batch) -> Batch:
        outputs = self.run([self.as_given(request) for request in batch])
        if outputs is None or isinstance(outputs, Mapping):
            what = "None" if outputs is None else f"a {type(outputs).__name__}"
            raise ValueError(f"run returned {what}; it must return one output for each request")
        copies = [torch.atleast_1d(as_tensor(output)).clone() for output in outputs]
        if len(copies) != len(batch):
            raise ValueError(f"run returned {len(copies)} outputs for {len(batch)} requests")
        return copies

    def attempt(self, batch: Batch) -> Batch:
        """Call with a batch of our own making, which `run` has every right to refuse."""
        try:
            return self.call(batch)
        except Exception as error:
            raise CannotRun(f"run raised {type(error).__name__}: {error}") from error

    def redrawn(self, request: Request) -> Request:
        """The same shape, filled with other tokens of the requests, so still valid input."""
        alike = [r.to(request) for r in self.requests if r.shape[1:] == request.shape[1:]]
        pool = torch.cat(alike)
        if not self.floats:
            pool = pool.unique(dim=0)
        picks = torch.randint(len(pool), (len(request),), generator=self.generator)
        unchanged = (pool[picks] == request).reshape(len(request), -1).all(dim=1).cpu()
        return pool[(picks + unchanged) % len(pool)]

    def loud(self, request: Request) -> Request:
        """Noise eight times the request's size, so that a faint leak survives rounding."""
        size = float(request.double().nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt()) or 1.0
        return (8 * size * torch.randn(request.shape, generator=self.generator)).to(request)

    def replacements(self) -> list[Callable[[Request], Request]]:
        """The ways to put other values in a request's place."""
        if self.floats:
            return [self.redrawn, self.loud]
        if len(torch.cat([r.flatten() for r in self.requests]).unique()) < 2:
            raise CannotRun("the requests hold one token id, so there is no other to draw")
        return [self.redrawn, self.redrawn]
