"""List the tensors that a loaded model holds in less precision than its checkpoint."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from helpers.checkpoints.hub import open_checkpoint
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.shards import DTYPES, Entry
from helpers.checks.precision.counterparts import Source, alike_at_the_start, by_name, by_value
from helpers.checks.precision.held import Held, held_by, library_model
from helpers.checks.precision.loaded_from import Origins, location, origins_of
from helpers.checks.precision.losses import LostPrecision, can_hold, in_pieces, measure
from helpers.checks.precision.precision_report import MEANINGS, PrecisionReport
from helpers.checks.precision.replaced import is_codes, replaced
from helpers.numerics.tensors import dtype_name
from helpers.runtime.errors import InputError
from helpers.runtime.text import counted, in_short, some_of

# Gaps that leave nothing of the checkpoint unverified: a new tensor, or one that no file holds.
NEVER_LOADED = ("not-in-checkpoint", "computed")
Rename = Callable[[str], str] | None


class _SkipError(Exception):
    """Its arguments are the name of a kind of gap, and why this tensor falls in it."""


def check_precision(
    model: nn.Module,
    checkpoint: str | os.PathLike[str] | Checkpoint | None = None,
    *,
    tolerance: float = 0.0,
    ignore: str | Collection[str] = (),
    rename: Callable[[str], str] | None = None,
    fresh: nn.Module | None = None,
) -> PrecisionReport:
    """Compare the values of every parameter and buffer with those that they were loaded from.

    A non-persistent buffer is in no checkpoint, so it is compared with what the model's own code
    makes. The model is neither run nor changed.

    Args:
        model: Any module, on any device. It may be compiled, parallel, offloaded or adapted.
        checkpoint: A safetensors folder, file or hub id. The default is where a transformers
            model says that it came from: the revision, subfolder or variant there that fits it.
        tolerance: Accept a rounded tensor whose error is at most this share of its standard
            deviation. It never excuses a computed buffer.
        ignore: Shell patterns for names of the model's tensors to leave out.
        rename: Turns a name in the checkpoint into the model's, where they cannot be matched.
        fresh: A newly built model, to supply the non-persistent buffers. A transformers model
            needs none.

    Raises:
        InputError: If the checkpoint cannot be read, none of its tensors can be compared, or it
            is not clear which checkpoint was loaded.
    """
    for given in (model, model if fresh is None else fresh):
        if not isinstance(given, nn.Module):
            raise TypeError(f"expected a torch.nn.Module, and got a {type(given).__name__}")
    if not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be a finite number from 0 up, and is {tolerance}")
    inner, patterns = library_model(model), [ignore] if isinstance(ignore, str) else ignore

    def against(one: Checkpoint) -> PrecisionReport:
        return _compared(model, _entries(one, rename), tolerance, patterns, fresh)

    if isinstance(checkpoint, Checkpoint):
        return against(checkpoint)
    if checkpoint is not None:
        source = os.fspath(checkpoint)
        if source != getattr(inner, "name_or_path", None) or Path(source).expanduser().exists():
            return against(open_checkpoint(source, lambda _: True))
    origins = origins_of(inner)
    if len(origins.candidates) == 1 and origins.certain:
        return against(origins.candidates[0])
    closest = _closest(origins.candidates, model, rename)
    return _agreed({location(one): against(one) for one in closest}, origins)


def _closest(candidates: list[Checkpoint], model: nn.Module, rename: Rename) -> list[Checkpoint]:
    """Return the checkpoints in which most tensors start as the model's do."""
    inner, held = library_model(model), held_by(model)
    scores = [
        alike_at_the_start(by_name(_entries(one, rename), held, inner), held) for one in candidates
    ]
    return [one for one, score in zip(candidates, scores, strict=True) if score == max(scores)]


def _agreed(reports: Mapping[Path, PrecisionReport], origins: Origins) -> PrecisionReport:
    """Return the verdict, if it does not depend on a guess at which checkpoint was loaded."""
    advice = "pass the folder or file that it was loaded from"
    unlike = {path: len(report.evidence.get("different", ())) for path, report in reports.items()}
    fitting = [path for path in reports if unlike[path] == min(unlike.values())]
    path, report = fitting[0], reports[fitting[0]]
    if unlike[path] and not origins.certain:
        raise InputError(
            f"the model has other values than {path} in {counted(unlike[path], 'tensor')}, and "
            f"does not record its revision, cache_dir, subfolder or variant; {advice}"
        )
    if len({(reports[one].ok, reports[one].findings) for one in fitting}) > 1:
        raise InputError(
            f"the model could have come from any of {some_of(fitting)}, and the verdict depends "
            f"on which; {advice}"
        )
    return replace(report, notes=(*report.notes, f"compared with {path}, which fits the model"))


def _compared(
    model: nn.Module,
    entries: Mapping[str, Entry],
    tolerance: float,
    patterns: Collection[str],
    fresh: nn.Module | None,
) -> PrecisionReport:
    inner, held = library_model(model), held_by(model)
    sources, notes = _paired(entries, held, inner)
    made = _computed(inner, fresh, held, notes)
    found = {id(held[name].tensor) for name in sources}
    used = {entry.name for source in sources.values() for entry in source.all}
    spare = {key: entry for key, entry in entries.items() if entry.name not in used}
    strangers = {
        name: one
        for name, one in held.items()
        if id(one.tensor) not in found and (one.persistent or is_codes(one.tensor))
    }
    new = {n: one for n, one in strangers.items() if not any(fnmatchcase(n, p) for p in patterns)}
    gone = replaced(spare, new, held.keys() - strangers.keys(), model, inner)
    ignored = _ignored([*held, *gone], patterns)

    results: dict[str, LostPrecision | None] = {}
    gaps: dict[str, _SkipError] = {}
    for name, one in held.items():
        if name in ignored or (name not in sources and id(one.tensor) in found):  # or it is tied
            continue
        try:
            if name in sources:
                results[name] = _against_checkpoint(name, one, sources[name])
            elif name in strangers and is_codes(one.tensor) and name not in made:
                raise _SkipError("replaced", "it holds quantised codes of an unknown tensor")
            elif one.persistent:
                raise _SkipError("not-in-checkpoint", "no tensor there has its name or values")
            elif one.tensor.is_floating_point() or one.tensor.is_complex() or name in made:
                results[name] = _against_code(name, one, made.get(name))
        except _SkipError as gap:
            gaps[name] = gap
    stored = [name for name in results if name in sources]
    buffers, unused = len(results) - len(stored), tuple(entry.name for entry in spare.values())
    for name, (entry, codes) in gone.items():
        if name in ignored:
            continue
        if codes is None:
            gaps[name] = _SkipError("replaced", "the model holds it in some other form")
        else:
            route = dtype_name(DTYPES[entry.dtype]), dtype_name(codes.dtype)
            results[name] = LostPrecision(name, "quantised", *route, math.prod(entry.shape))
    if len(results) == buffers:
        why = "; ".join(_reasons(gaps).values()) or "the model has none, or all are ignored"
        raise InputError(
            f"no tensor could be compared with the checkpoint: {why}. "
            f"The checkpoint has {some_of(entries) or 'no tensors'}"
        )

    exact = [n for n in stored if results[n] is None and _is_narrower(held[n], sources[n])]
    for names, what in [
        (exact, "in a narrower dtype that lost nothing"),
        (unused, "of the checkpoint not found in the model"),
        (ignored, "ignored, as asked"),
    ]:
        notes += [f"{counted(len(names), 'tensor')} {what}: {some_of(names, 2)}"] * bool(names)
    values = counted(sum(held[name].tensor.numel() for name in stored), "value")
    covered = f"{counted(len(stored), 'tensor')} ({values}) against the checkpoint"
    if buffers:
        covered += f", and {counted(buffers, 'buffer')} against the model's own code"
    losses = _ranked([loss for loss in results.values() if loss], tolerance)
    kinds = {kind: tuple(one for one in losses if one.kind == kind) for kind in MEANINGS}
    return PrecisionReport(
        {kind: group for kind, group in kinds.items() if group},
        _reasons(gaps),
        covered,
        tuple(notes),
        losses={loss.name: loss for loss in losses},
        intact=tuple(name for name, loss in results.items() if loss is None),
        uncompared={name: gap.args[1] for name, gap in gaps.items()},
        unused=unused,
        unverified=tuple(name for name, gap in gaps.items() if gap.args[0] not in NEVER_LOADED),
    )


def _entries(checkpoint: Checkpoint, rename: Rename) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for key in checkpoint:
        entry = checkpoint.entry(key)  # raises for an absent or damaged shard
        if (other := entries.setdefault(rename(key) if rename else key, entry)) is not entry:
            raise InputError(f"rename gives {other.name} and {key} the same name")
    return entries


def _ignored(held: Collection[str], patterns: Collection[str]) -> dict[str, None]:
    names: dict[str, None] = {}
    for pattern in patterns:
        if not (matches := [name for name in held if fnmatchcase(name, pattern)]):
            raise InputError(f"ignore: {pattern!r} matches none of {some_of(held)}")
        names |= dict.fromkeys(matches)
    return names


def _paired(
    entries: Mapping[str, Entry], held: Mapping[str, Held], inner: Any
) -> tuple[dict[str, Source], list[str]]:
    # A loader passes over an old checkpoint's copy of a buffer that is now computed.
    sources = by_name(entries, {name: one for name, one in held.items() if one.persistent}, inner)
    used = {entry.name for source in sources.values() for entry in source.all}
    found = {id(held[name].tensor) for name in sources}
    left = {
        id(one.tensor): name
        for name, one in reversed(list(held.items()))
        if id(one.tensor) not in found and one.persistent and one.has_values and _is_plain(one)
    }
    spare = [entry for entry in entries.values() if entry.name not in used]
    guessed = by_value(spare, {name: held[name] for name in left.values()})
    pairs = some_of((f"{name} is {guessed[name].all[0].name}" for name in sorted(guessed)), 2)
    note = f"{counted(len(guessed), 'tensor')} paired by shape and values: {pairs}"
    return sources | guessed, [note] * bool(guessed)


def _computed(
    inner: Any, fresh: nn.Module | None, held: Mapping[str, Held], notes: list[str]
) -> dict[str, Tensor]:
    if fresh is not None:
        return {name: one.tensor for name, one in held_by(fresh).items() if not one.persistent}
    if inner is None or all(one.persistent for one in held.values()):
        return {}
    from helpers.checks.precision.computed import computed_buffers

    try:
        return computed_buffers(inner)
    except Exception as error:  # a model's constructor can raise anything
        notes.append(f"the model could not be built again from its config: {in_short(error)}")
        return {}


def _against_checkpoint(name: str, one: Held, source: Source) -> LostPrecision | None:
    entry, tensor = source.all[0], one.tensor
    if hasattr(tensor, "placements"):
        raise _SkipError("sharded", "this process holds only a part of it")
    if any(each.dtype not in DTYPES for each in source.all):
        raise _SkipError("packed", "the checkpoint's dtype is unknown")
    stored = DTYPES[entry.dtype]
    if not one.has_values:
        raise _SkipError("no-values", "it is on the meta device")
    if _is_wide(stored) and not _is_plain(one):
        plain = type(tensor) in (Tensor, nn.Parameter)
        form = dtype_name(tensor.dtype) if plain else type(tensor).__name__
        if not (plain and tensor.is_floating_point()) or _differs(name, one, source):
            return LostPrecision(name, "quantised", dtype_name(stored), form, tensor.numel())
    unpacked = stored.itemsize == 1 and stored != tensor.dtype
    if unpacked and (source.converter or _differs(name, one, source)):
        raise _SkipError("packed", "it was unpacked from a quantised tensor")
    return _measured(name, one, source)


def _differs(name: str, one: Held, source: Source) -> bool:
    """Whether values were scaled on their way to or from 8 bits, and not merely cast."""
    loss = _measured(name, one, source)
    return loss is not None and loss.kind == "different"


def _measured(name: str, one: Held, source: Source) -> LostPrecision | None:
    try:
        values = one.read()
        return measure(name, lambda: source.pieces(name, values))
    except InputError:
        raise
    except Exception as error:  # from a converter, an offloading hook or a subclass of Tensor
        raise _SkipError("not-comparable", in_short(error)) from error


def _against_code(name: str, one: Held, made: Tensor | None) -> LostPrecision | None:
    tensor, dtype = one.tensor, dtype_name(one.tensor.dtype)
    if made is None:
        raise _SkipError("computed", f"it is {dtype} and in no checkpoint; pass fresh=")
    if one.has_values and not made.is_meta and made.shape == tensor.shape:
        loss = measure(name, lambda: in_pieces(made, one.read()), computed=True)
        if loss is None or loss.kind != "different":
            return loss
    if not can_hold(tensor.dtype, made.dtype):
        source = dtype_name(made.dtype)
        return LostPrecision(name, "narrowed", source, dtype, tensor.numel(), computed=True)
    raise _SkipError(
        "computed", "its dtype is right, but building it again does not give its values"
    )


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _is_plain(one: Held) -> bool:
    """Not codes, nor a subclass such as torchao's or bitsandbytes', which hides its codes."""
    hides = hasattr(one.tensor, "__tensor_flatten__") or getattr(one.tensor, "quant_state", None)
    return (_is_wide(one.tensor.dtype) or one.tensor.is_complex()) and not hides


def _is_narrower(one: Held, source: Source) -> bool:
    return not can_hold(one.tensor.dtype, DTYPES[source.all[0].dtype])


def _ranked(losses: list[LostPrecision], tolerance: float) -> list[LostPrecision]:
    def judged(loss: LostPrecision) -> LostPrecision:
        rounded = loss.kind in ("narrowed", "widened") and not loss.computed
        small = loss.error is not None and tolerance > 0 and loss.error <= tolerance
        return replace(loss, kind="rounding") if rounded and small else loss

    return sorted(map(judged, losses), key=lambda loss: -(loss.error or 0))


def _reasons(gaps: Mapping[str, _SkipError]) -> dict[str, str]:
    groups = defaultdict(list)
    for name, gap in gaps.items():
        groups[gap.args[0]].append(name)
    return {
        kind: f"{names[0]} ({gaps[names[0]].args[1]})"
        + f" and {len(names) - 1:,} more" * (len(names) > 1)
        for kind, names in groups.items()
    }
