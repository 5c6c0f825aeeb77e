"""The function under diagnosis, wrapped so that one experiment cannot disturb another."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from helpers.numerics.diagnosis.failed_calls import CallFailed, CannotRun, Size
from helpers.numerics.diagnosis.index_guard import IndexGuard, OutOfRange
from helpers.numerics.noise import perturb
from helpers.numerics.tensors import as_dense, as_tensor, is_inexact, overlaps_itself, same_layout

Request = Shaped[Tensor, "tokens ..."]
Batch = list[Request]


class Subject:
    """Calls `run` on copies, keeps copies of what it returns, and makes varied requests.

    Attributes:
        notes: What the experiments met that the reader of a verdict should know.
        unsure: For a finding whose experiment ran but could not have shown it, why not.
        partly: For a finding of whose experiments some did not run, the first of those and why.
        failures: The calls of experiments that raised. Watched and nudged calls are not among them.
        served_lengths: The length of every request in a call that worked.
        loosest: The largest error that any experiment would have taken for rounding.
    """

    def __init__(self, run: Callable[[list[Any]], Any], requests: Sequence[Any]) -> None:
        if len(requests) == 0:
            raise ValueError("there are no requests to diagnose")
        self.run = run
        given = [as_dense(request) for request in requests]
        self.requests = [request.clone() for request in given]
        for index, request in enumerate(self.requests):
            if request.ndim == 0 or len(request) == 0:
                raise ValueError(f"request {index} has no tokens; they go on the first axis")
        self.kind = type(requests[0])
        self.floats = all(is_inexact(request.dtype) for request in self.requests)
        self.generator = torch.Generator().manual_seed(0)
        self._layouts = {
            (request.shape, request.dtype): same_layout(request)
            for request in given
            if not (request.is_contiguous() or overlaps_itself(request))
        }
        self._pool = cache(self._tokens_like)
        self.returns_tensors = False
        self.notes: list[str] = []
        self.unsure: dict[str, str] = {}
        self.partly: dict[str, str] = {}
        self.failures: list[CallFailed] = []
        self.served_lengths: set[int] = set()
        self._served: set[Size] = set()
        self.loosest = 0.0
        self.baseline = self.call(self.requests)

    def as_given(self, request: Request) -> Any:
        """A copy of the request, in the type and with the strides that the caller used."""
        layout = self._layouts.get((request.shape, request.dtype))
        twin = request.clone() if layout is None else same_layout(layout).copy_(request)
        if issubclass(self.kind, Tensor):
            return twin
        return twin.numpy() if issubclass(self.kind, np.ndarray) else twin.tolist()

    def call(self, batch: Batch) -> Batch:
        outputs = self.run([self.as_given(request) for request in batch])
        if outputs is None or isinstance(outputs, Mapping):
            what = "None" if outputs is None else f"a {type(outputs).__name__}"
            raise ValueError(f"run returned {what}; it must return one output for each request")
        copies = []
        for output in outputs:
            self.returns_tensors |= isinstance(output, Tensor)
            copies.append(kept(output))
        if len(copies) != len(batch):
            raise ValueError(f"run returned {len(copies)} outputs for {len(batch)} requests")
        self._served.add(Size.of(batch))
        self.served_lengths.update(map(len, batch))
        return copies

    def attempt(self, batch: Batch) -> Batch:
        """Call with a batch of our own making. Any exception becomes a `CallFailed`."""
        try:
            if uses_gpu() and not self.has_served(batch):
                self._check_indices(batch)
            return self.call(batch)
        except Exception as error:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # raises if CUDA is lost, when every later call would fail
            raise CallFailed(batch, error) from error

    def _check_indices(self, batch: Batch) -> None:
        """Raise OutOfRange if the batch exceeds a table, such as that of learned positions."""
        try:
            with IndexGuard():
                self.call(batch)
        except OutOfRange:
            raise
        except Exception:  # it may be the guard's doing, so the plain call decides
            return

    def has_served(self, batch: Batch) -> bool:
        """Return whether a call has worked that was at least as large in every way."""
        return any(map(Size.of(batch).fits_in, self._served))

    def has_only_given_values(self, batch: Batch) -> bool:
        """Return whether every value in the batch occurs in the caller's requests."""
        ours, given = (
            torch.cat([widened(as_tensor(request)).flatten().double().cpu() for request in side])
            for side in (batch, self.requests)
        )
        return bool(torch.isin(ours, given).all())

    @contextmanager
    def trying(self, experiment: str, *names: str) -> Iterator[None]:
        """Run one of several experiments for the named findings, and record it if it cannot."""
        try:
            yield
        except CannotRun as reason:
            self.left_out(experiment, names, reason)

    def left_out(self, experiment: str, names: Sequence[str], reason: CannotRun) -> None:
        """Record that an experiment for the named findings did not run."""
        for name in names:
            self.partly.setdefault(name, f'in part, as "{experiment}" did not run: {reason}')
        if isinstance(reason, CallFailed):
            self.failures.append(reason)

    def one_by_one(self, batch: Batch) -> Batch:
        return [self.attempt([request])[0] for request in batch]

    def nudged(self, batch: Batch, dtype: torch.dtype, seed: int | None) -> Batch:
        """Float requests moved by one step of `dtype`, if there is a seed."""
        if seed is None or not self.floats:
            return batch
        return [r if r.itemsize == 1 else perturb(r, dtype, seed) for r in batch]

    def redrawn(self, request: Request) -> Request:
        """The same shape, filled with other tokens of the requests, so still valid input."""
        pool = self._pool(request.shape[1:], request.dtype, request.device)
        picks = torch.randint(len(pool), (len(request),), generator=self.generator)
        unchanged = (pool[picks] == widened(request)).reshape(len(request), -1).all(dim=1).cpu()
        return pool[(picks + unchanged) % len(pool)].to(request.dtype)

    def loud(self, request: Request) -> Request:
        """Noise eight times the request's size, so that a faint leak survives rounding."""
        sizes = widened(request).abs().double().nan_to_num(0.0, 0.0, 0.0)
        size = float(sizes.square().mean().sqrt()) or 1.0
        dtype = torch.complex64 if request.is_complex() else torch.float32
        noise = torch.randn(request.shape, generator=self.generator, dtype=dtype)
        return (8 * size * noise).to(request)

    def replacements(self) -> list[Callable[[Request], Request]]:
        """The ways to put other values in a request's place."""
        if self.floats:
            return [self.redrawn, self.loud]
        if len(torch.cat([r.flatten().long() for r in self.requests]).unique()) < 2:
            raise CannotRun("the requests hold one token id, so there is no other to draw")
        return [self.redrawn, self.redrawn]

    def _tokens_like(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        alike = [widened(r.to(device, dtype)) for r in self.requests if r.shape[1:] == shape]
        return torch.cat(alike) if self.floats else torch.cat(alike).unique(dim=0)


def uses_gpu() -> bool:
    return torch.cuda.is_initialized()


def kept(output: Any) -> Request:
    """A copy of one output, which a later call cannot overwrite."""
    return torch.atleast_1d(as_tensor(output)).clone()


def widened(values: Request) -> Request:
    """PyTorch has almost no operators for FP8, or for unsigned integers past 8 bits."""
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return values.long()
    return values.float() if values.is_floating_point() and values.itemsize == 1 else values


def doubled(batch: Batch) -> Batch:
    """Each request twice as long."""
    return [torch.cat([request, request]) for request in batch]
