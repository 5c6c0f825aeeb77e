"""From NVIDIA's download to a checked `MambaLMHeadModel`."""

import ctypes
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from helpers.runtime.errors import InputError
from helpers.systems.mamba2.megatron.geometry import MAMBA2_8B, Geometry, mapped_state
from helpers.systems.mamba2.megatron.pins import CHECKPOINT_SHA256, verify
from helpers.systems.mamba2.megatron.unpickle import restricted_load

FILE = "model_optim_rng.pt"
CHUNK = 1 << 22  # elements that are copied and cast at a time


@dataclass(frozen=True)
class Receipt:
    """What was loaded, and how it was cast. `zeroed` values are among the `changed` ones."""

    sha256: tuple[str, ...]
    geometry: Geometry
    tensors: int
    parameters: int
    stored_dtypes: tuple[str, ...]
    dtype: str
    changed: int
    zeroed: int
    format: int = 1


class Loaded(NamedTuple):
    model: Any
    receipt: Receipt


def load_megatron(
    path: str | os.PathLike[str],
    *,
    sha256: str | Sequence[str] = CHECKPOINT_SHA256,
    geometry: Geometry = MAMBA2_8B,
    dtype: torch.dtype = torch.float16,
    device: str = "cuda",
) -> Loaded:
    """Load a checkpoint file or folder. Any file but NVIDIA's needs its own `sha256`.

    Tensor-parallel shards need one digest each, in the order of their ranks. float16 is the usual
    choice for this model, but Megatron ran it in bfloat16.
    """
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise InputError(f"dtype must be float16, bfloat16 or float32, not {dtype}")
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise InputError('there is no CUDA GPU; pass device="cpu"')
    files, pins = (
        find_files(Path(path).expanduser()),
        [sha256] if isinstance(sha256, str) else sha256,
    )
    if len(pins) != len(files):
        raise InputError(f"{path}: has {len(files)} shards, so it needs as many digests")
    if geometry.ngroups % len(files):
        raise InputError(f"{path}: {len(files)} shards cannot share {geometry.ngroups} groups")
    digests = tuple(verify(file, pin) for file, pin in zip(files, pins, strict=True))
    ranks = [_read_rank(file, geometry, len(files)) for file in files]

    model, counts = build_model(geometry), Counter[str]()
    weights = {
        name: assemble(name, [rank[name] for rank in ranks], geometry, dtype, device, counts)
        for name in geometry.shapes()
    }
    model.load_state_dict(weights, strict=True, assign=True)
    check_model(model, geometry)
    receipt = Receipt(
        sha256=digests,
        geometry=geometry,
        tensors=len(weights),
        parameters=sum(weight.numel() for weight in weights.values()),
        stored_dtypes=tuple(sorted({str(t.dtype) for rank in ranks for t in rank.values()})),
        dtype=str(dtype),
        changed=counts["changed"],
        zeroed=counts["zeroed"],
    )
    return Loaded(model.eval().requires_grad_(False), receipt)


def find_files(path: Path) -> list[Path]:
    """Return each rank's file, given one file, the download's folder, or a folder between."""
    if not path.is_dir():
        return [path]
    if os.path.lexists(path / FILE):
        return [path / FILE]
    latest = path / "latest_checkpointed_iteration.txt"
    step = latest.read_text("utf-8-sig", "replace").strip() if latest.is_file() else ""
    inner = f"iter_{int(step):07}" if re.fullmatch("[0-9]{1,9}", step) else "release"
    for folder in (path, path / inner):
        if names := sorted(rank.name for rank in folder.glob("mp_rank_*")):
            if names != [f"mp_rank_{n:02}" for n in range(len(names))]:
                raise InputError(
                    f"{folder}: a rank is missing, or it is pipeline-parallel: {names}"
                )
            return [folder / name / FILE for name in names]
    raise InputError(f"{path}: has no {FILE}, at its root or under {inner}/mp_rank_00")


def build_model(geometry: Geometry) -> Any:
    """Return the model on the meta device, where it takes no memory."""
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    mixer = {"layer": "Mamba2", "chunk_size": geometry.chunk_size, "use_mem_eff_path": False}
    config = MambaConfig(
        d_model=geometry.d_model,
        n_layer=geometry.layers,
        vocab_size=geometry.vocab_size,
        ssm_cfg=geometry.mixer() | mixer,
        residual_in_fp32=False,
        fused_add_norm=False,
        pad_vocab_size_multiple=128,
        tie_embeddings=False,
    )
    return MambaLMHeadModel(config, device="meta")


def check_model(model: Any, geometry: Geometry) -> None:
    """Refuse two mistakes that no shape shows: a norm over the whole width, and a tied head."""
    for number, layer in enumerate(model.backbone.layers):
        norm = layer.mixer.norm
        if norm.group_size != geometry.inner // geometry.ngroups or norm.norm_before_gate:
            raise InputError(f"layer {number} must gate first, and then normalise each group")
    if torch.equal(model.lm_head.weight, model.backbone.embedding.weight):
        raise InputError("the head is tied to the embedding, but this model's is untied")


def _read_rank(file: Path, geometry: Geometry, ranks: int) -> dict[str, Tensor]:
    saved = restricted_load(file)
    tensors = mapped_state(saved, geometry, ranks, str(file))
    # Shapes give only groups x state, so compare each with the training arguments, if any.
    expected = {"mamba_num_groups": geometry.ngroups, "mamba_state_dim": geometry.d_state}
    for argument, value in expected.items():
        if (found := getattr(saved.get("args"), argument, None)) not in (None, value):
            raise InputError(f"{file}: was trained with {argument}={found}, not {value}")
    return tensors


def assemble(
    name: str,
    shards: Sequence[Tensor],
    geometry: Geometry,
    dtype: torch.dtype,
    device: str,
    counts: Counter[str],
) -> Tensor:
    """Join the ranks' shards in new memory, and count what the cast `changed` and `zeroed`."""
    axis, sections = geometry.sections(name)
    if not sections and not all(torch.equal(shards[0], shard) for shard in shards[1:]):
        raise InputError(f"{name} should be the same on every rank, and is not")
    shape = list(shards[0].shape)
    shape[axis] = sum(sections) or shape[axis]
    whole = torch.empty(shape, dtype=dtype, device=device)
    for target, source in _slices(whole, shards, axis, sections):
        rows = max(1, CHUNK // source[0].numel())
        for into, chunk in zip(target.split(rows), source.split(rows), strict=True):
            original = chunk.to(device)
            into.copy_(original)
            if not into.isfinite().all():
                cause = f"overflows {dtype}" if original.isfinite().all() else "is not finite"
                raise InputError(f"{name} {cause}")
            if original.dtype != dtype:
                changed = into.to(original.dtype) != original
                counts.update(changed=int(changed.sum()), zeroed=int((changed & (into == 0)).sum()))
            _release(chunk)
    return whole


def _slices(
    whole: Tensor, shards: Sequence[Tensor], axis: int, sections: list[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (target, source) pairs: section by section, and in each, rank by rank."""
    if not sections:
        yield whole, shards[0]
        return
    sizes = [size // len(shards) for size in sections]
    by_section = zip(*(shard.split(sizes, axis) for shard in shards), strict=True)
    sources = [part for parts in by_section for part in parts]
    yield from zip(whole.split([s.shape[axis] for s in sources], axis), sources, strict=True)


def _release(chunk: Tensor) -> None:
    """Unmap a copied chunk's pages, or the process would hold the file as well as the model."""
    first = -(-chunk.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (chunk.data_ptr() + chunk.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and chunk.is_contiguous() and not chunk.untyped_storage().resizable():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
