"""The function under test, wrapped so that one experiment cannot disturb another."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float64, Shaped
from torch import Tensor

from helpers.numerics.modes import EagerDispatchMode
from helpers.numerics.noise import perturb
from helpers.numerics.report import Skip
from helpers.numerics.tensors import as_dense, as_tensor, is_inexact, overlaps_itself, same_layout
from helpers.runtime.errors import raise_site
from helpers.runtime.text import in_short

Request = Shaped[Tensor, "tokens ..."]
Batch = list[Request]
Run = Callable[[Batch], Batch]

# A ValueError from one of these means that `run` has called it wrongly.
MISUSED = {"numpy", "helpers.numerics", *sys.stdlib_module_names}
# These operators take (tensor, dim, index, ...).
ALONG_ONE_DIM = {
    "gather",
    "index_add",
    "index_copy",
    "index_fill",
    "index_select",
    "scatter",
    "scatter_add",
    "scatter_reduce",
}


class BatchedFunction:
    """Calls `run` on copies, keeps copies of what it returns, and makes up other requests.

    Attributes:
        baseline: The outputs of the first call, which is on the user's own requests.
        floats: Whether the requests are float features, and not token ids.
        served_lengths: The length of every request in a call that worked.
        notes: What the experiments met that the reader of a report should know.
    """

    def __init__(self, run: Callable[[list[Any]], Any], requests: Sequence[Any]) -> None:
        if len(requests) == 0:
            raise ValueError("there are no requests to diagnose")
        originals = [as_dense(request) for request in requests]
        for index, request in enumerate(originals):
            if request.ndim == 0 or len(request) == 0:
                raise ValueError(f"request {index} has no tokens; they go on the first axis")
        self.run = run
        self.requests = [request.clone() for request in originals]
        self.floats = all(is_inexact(request.dtype) for request in originals)
        self.returns_tensors = False
        self.served_lengths: set[int] = set()
        self.notes: list[str] = []
        self._request_type = type(requests[0])
        self._layouts = {
            (request.shape, request.dtype): same_layout(request)
            for request in originals
            if not (request.is_contiguous() or overlaps_itself(request))
        }
        self._generator = torch.Generator().manual_seed(0)
        self._token_pool = cache(self._tokens_like)
        self._served: set[Size] = set()
        self.baseline = self.call(self.requests)

    def call(self, batch: Batch) -> Batch:
        """Return copies of `run`'s outputs for a batch."""
        outputs = self.run([self.as_input(request) for request in batch])
        if outputs is None or isinstance(outputs, Mapping):
            what = "None" if outputs is None else f"a {type(outputs).__name__}"
            raise ValueError(f"run returned {what}; it must return one output for each request")
        copies = []
        for output in outputs:
            self.returns_tensors |= isinstance(output, Tensor)
            copies.append(copy_output(output))
        if len(copies) != len(batch):
            raise ValueError(f"run returned {len(copies)} outputs for {len(batch)} requests")
        self._served.add(Size.of(batch))
        self.served_lengths.update(map(len, batch))
        return copies

    def attempt(self, batch: Batch) -> Batch:
        """Call `run` for an experiment. Any exception becomes a `CallFailed`."""
        try:
            if uses_gpu() and not self.has_served(batch):
                self._check_indices(batch)
            return self.call(batch)
        except Exception as error:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # raises if CUDA is lost, when every later call would fail
            raise CallFailed(batch, error) from error

    def one_by_one(self, batch: Batch) -> Batch:
        """Return each request's output from a call of its own."""
        return [self.attempt([request])[0] for request in batch]

    def as_input(self, request: Request) -> Any:
        """Return a copy of the request, in the type and with the strides that the caller used."""
        layout = self._layouts.get((request.shape, request.dtype))
        copy = request.clone() if layout is None else same_layout(layout).copy_(request)
        if issubclass(self._request_type, Tensor):
            return copy
        return copy.numpy() if issubclass(self._request_type, np.ndarray) else copy.tolist()

    def has_served(self, batch: Batch) -> bool:
        """Return whether a call has worked that was at least as large in every way."""
        return any(map(Size.of(batch).fits_in, self._served))

    def is_in_domain(self, batch: Batch) -> bool:
        """Return whether every value in the batch occurs in the caller's requests."""
        return bool(torch.isin(as_vector(batch), as_vector(self.requests)).all())

    def perturbed(self, batch: Batch, dtype: torch.dtype, seed: int | None) -> Batch:
        """Return float requests moved by one ULP of `dtype`, if there is a seed."""
        if seed is None or not self.floats:
            return batch
        return [r if r.itemsize == 1 else perturb(r, dtype, seed) for r in batch]

    def resampled(self, request: Request) -> Request:
        """Return the same shape, filled with other tokens of the requests, so still valid input."""
        pool = self._token_pool(request.shape[1:], request.dtype, request.device)
        picks = torch.randint(len(pool), (len(request),), generator=self._generator, device="cpu")
        unchanged = (pool[picks] == upcast(request)).reshape(len(request), -1).all(dim=1).cpu()
        return pool[(picks + unchanged) % len(pool)].to(request.dtype)

    def large_noise(self, request: Request) -> Request:
        """Return noise eight times the request's RMS, so that a faint leak survives rounding."""
        sizes = upcast(request).abs().double().nan_to_num(0.0, 0.0, 0.0)
        rms = float(sizes.square().mean().sqrt()) or 1.0
        dtype = torch.complex64 if request.is_complex() else torch.float32
        noise = torch.randn(request.shape, generator=self._generator, dtype=dtype, device="cpu")
        return (8 * rms * noise).to(request)

    def replacements(self) -> list[Callable[[Request], Request]]:
        """Return the ways to put other values in a request's place."""
        if self.floats:
            return [self.resampled, self.large_noise]
        if len(torch.cat([r.flatten().long() for r in self.requests]).unique()) < 2:
            raise Skip("the requests hold one token id, so there is no other to draw")
        return [self.resampled, self.resampled]

    def _tokens_like(
        self, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> Shaped[Tensor, "tokens ..."]:
        alike = [upcast(r.to(device, dtype)) for r in self.requests if r.shape[1:] == shape]
        return torch.cat(alike) if self.floats else torch.cat(alike).unique(dim=0)

    def _check_indices(self, batch: Batch) -> None:
        """Raise OutOfRange if the batch exceeds a table, such as that of learned positions."""
        try:
            with IndexGuard():
                self.call(batch)
        except OutOfRange:
            raise
        except Exception as error:
            self.call(batch)  # raises again, unless the guard was the cause
            self.notes.append(f"could not check the indices on the host: {in_short(error)}")


class Size(NamedTuple):
    """The three sizes of a batch on which a correct function may have an upper limit."""

    requests: int
    longest: int
    tokens: int

    @classmethod
    def of(cls, batch: Sequence[Sized]) -> "Size":
        lengths = [len(request) for request in batch]
        return cls(len(lengths), max(lengths), sum(lengths))

    def fits_in(self, other: "Size") -> bool:
        return all(ours <= theirs for ours, theirs in zip(self, other, strict=True))


class CallFailed(Skip):
    """`run` raised on an experiment's batch. Whether that is a crash is decided at the end.

    Attributes:
        batch: The requests of that call.
        refused: Whether `run` rejected them on purpose, or ran out of a resource.
        site: Where it raised.
    """

    def __init__(self, batch: Batch, error: Exception) -> None:
        super().__init__(f"run raised {in_short(error)}")
        self.batch, self.refused, self.site = batch, is_refusal(error), raise_site(error)


def is_refusal(error: Exception) -> bool:
    """Return whether a caught error says that the call is unsupported, or too costly."""
    if isinstance(error, NotImplementedError | MemoryError | torch.OutOfMemoryError):
        return True
    if type(error).__name__ == "FailOnRecompileLimitHit":  # importing Dynamo takes seconds
        return True
    site = raise_site(error)
    misused = any(f"{site.module}.".startswith(f"{package}.") for package in MISUSED)
    return isinstance(error, ValueError) and site.deliberate and not misused


class OutOfRange(IndexError):
    """An operator was about to index past the end of a tensor."""


class IndexGuard(EagerDispatchMode):
    """A context that checks the indices of PyTorch's indexing operators on the host.

    On a GPU an index out of range is a device-side assert, after which the process has no CUDA.
    """

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for index, size in _indices(name.removesuffix("_"), args):
            if index.numel() and (largest := int(index.max())) >= size:
                raise OutOfRange(f"index {largest} is out of range for size {size}, in {name}")
        return func(*args, **kwargs)


def _indices(name: str, args: Any) -> Iterator[tuple[Tensor, int]]:
    """Yield each index tensor of an operator, with the size of the dimension that it indexes."""
    if name == "embedding":
        yield args[1], len(args[0])
    elif name in ALONG_ONE_DIM and args[0].ndim:
        yield args[2], args[0].shape[args[1]]
    elif name in ("index", "index_put"):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, args[0].shape[dim]
            dim += index.ndim if is_mask else 1


def uses_gpu() -> bool:
    """Return whether this process has started CUDA."""
    return torch.cuda.is_initialized()


def copy_output(output: Any) -> Request:
    """Return a copy of one output, which a later call cannot overwrite."""
    return torch.atleast_1d(as_tensor(output)).clone()


def upcast(values: Request) -> Request:
    """Return FP8 as float32 and wide unsigned integers as int64, since those lack operators."""
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return values.long()
    return values.float() if values.is_floating_point() and values.itemsize == 1 else values


def as_vector(batch: Batch) -> Float64[Tensor, " values"]:
    """Return all the values of a batch, end to end, on the CPU."""
    return torch.cat([upcast(as_tensor(part)).flatten().double().cpu() for part in batch])


def doubled(batch: Batch) -> Batch:
    """Return each request twice as long."""
    return [torch.cat([request, request]) for request in batch]
