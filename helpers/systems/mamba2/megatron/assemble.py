"""Join ranks' shards and cast them, a piece at a time, counting what the cast changes."""

import ctypes
import mmap
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from helpers.runtime.errors import InputError
from helpers.systems.mamba2.megatron.geometry import Geometry

PIECE = 1 << 22  # values


def assemble(
    name: str,
    shards: Sequence[Tensor],
    geometry: Geometry,
    dtype: torch.dtype,
    device: str,
    tally: Counter[str],
) -> Tensor:
    """One whole tensor, in new memory. `tally` counts the values `changed` and `zeroed`."""
    axis, sections = geometry.sections(name)
    if not sections and not all(torch.equal(shards[0], shard) for shard in shards[1:]):
        raise InputError(f"{name} should be the same on every rank, and is not")
    shape = list(shards[0].shape)
    shape[axis] = sum(sections) or shape[axis]
    whole = torch.empty(shape, dtype=dtype, device=device)
    for target, source in _slices(whole, shards, axis, sections):
        rows = max(1, PIECE // source[0].numel())
        for into, piece in zip(target.split(rows), source.split(rows), strict=True):
            original = piece.to(device)
            into.copy_(original)
            if not into.isfinite().all():
                cause = f"overflows {dtype}" if original.isfinite().all() else "is not finite"
                raise InputError(f"{name} {cause}")
            if original.dtype != dtype:
                changed = into.to(original.dtype) != original
                tally.update(changed=int(changed.sum()), zeroed=int((changed & (into == 0)).sum()))
            _release(piece)
    return whole


def _slices(
    whole: Tensor, shards: Sequence[Tensor], axis: int, sections: list[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of (where it goes, what goes there): section by section, and in each, rank by rank."""
    if not sections:
        yield whole, shards[0]
        return
    sizes = [size // len(shards) for size in sections]
    by_section = zip(*(shard.split(sizes, axis) for shard in shards), strict=True)
    sources = [part for parts in by_section for part in parts]
    yield from zip(whole.split([s.shape[axis] for s in sources], axis), sources, strict=True)


def _release(piece: Tensor) -> None:
    """Unmap a copied piece's pages, or the process would hold the file as well as the model."""
    first = -(-piece.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (piece.data_ptr() + piece.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and piece.is_contiguous() and not piece.untyped_storage().resizable():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
