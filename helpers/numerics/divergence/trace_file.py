"""A trace on disk: a safetensors file, with all that is not a tensor as JSON in its metadata."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from helpers.checkpoints.files import JSON_LIMIT, open_file, parse_object
from helpers.checkpoints.shards import read_header
from helpers.numerics.distances import as_rows
from helpers.numerics.divergence.circumstances import (
    Circumstances,
    Fingerprint,
    bytes_of,
    digest_of,
)
from helpers.numerics.divergence.magnification import Decision, Gain, Spot
from helpers.numerics.divergence.tracing import MODEL, Call, Trace
from helpers.numerics.tensors import as_dense, dtype_name
from helpers.numerics.ties import Choice
from helpers.runtime.errors import InputError

FORMAT = 1
KEY = "casebook_trace"  # in the metadata, with a JSON object as its text
DIGEST = f"{KEY}_sha256"  # of that text
MARK = re.compile(rb'"%s(_sha256)?"\s*:\s*"' % KEY.encode())
NATIVE = {  # with their names in safetensors; others are stored as their bytes
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class SavedRun(Trace):
    """A trace that has no `run`, and so cannot be repeated.

    Attributes:
        gains: How much each tensor magnifies rounding. Empty if that was not measured.
        decisions: The run's discrete choices.
    """

    def __init__(self, modules: set[str], has_gradients: bool) -> None:
        self.modules, self.has_gradients = modules, has_gradients
        self.given, self.made = defaultdict(dict), defaultdict(dict)
        self.caller, self.dtypes, self.parameters, self.overwrote = {}, {}, {}, {}
        self.absent, self.kept_inside = set(), set()
        self.gains: dict[Spot, Gain] = {}
        self.decisions: list[Decision] = []

    @classmethod
    def of(cls, live: Trace) -> Self:
        kept = cls(live.modules, live.has_gradients)
        vars(kept).update({name: x for name, x in vars(live).items() if name in vars(kept)})
        kept.parameters = {n: (as_dense(x).cpu(), at) for n, (x, at) in live.parameters.items()}
        return kept


class Saved(NamedTuple):
    """What a file holds.

    Attributes:
        runs: The plain run, and then, if parts were compiled or fused, one with them opened.
        circumstances: The environment, and the fingerprints of the weights and inputs.
        summed: The parts of the result that the default loss took. None without that loss.
    """

    runs: list[SavedRun]
    circumstances: Circumstances
    summed: list[str] | None


def is_trace(path: Path) -> bool:
    """The header is not parsed, so that a trace which is cut short is still known as one."""
    with open_file(path) as file:
        length = int.from_bytes(file.read(8), "little")
        return file.read(1) == b"{" and bool(MARK.search(file.read(min(length, JSON_LIMIT))))


def write_trace(saved: Saved, file: BinaryIO) -> None:
    """Equal tensors are stored once: most outputs are some other module's input."""
    tensors: dict[str, Tensor] = {}
    known: dict[tuple[str, tuple[int, ...], str], str] = {}

    def put(name: str, values: Tensor) -> str:
        kind = dtype_name(values.dtype), tuple(values.shape), digest_of(values)
        if kind not in known:
            known[kind] = key = f"{len(known)}:{name}"
            raw = bytes_of(values)
            tensors[key] = raw.view(values.dtype).view(kind[1]) if values.dtype in NATIVE else raw
        return known[kind]

    def prints(found: dict[str, Fingerprint]) -> dict[str, Any]:
        return {
            name: [dtype_name(x.dtype), x.shape, x.digest, put(f"sample of {name}", x.sample)]
            for name, x in found.items()
        }

    contents = {
        "format": FORMAT,
        "environment": saved.circumstances.environment,
        "runs": [_run_as_json(run, put) for run in saved.runs],
        "weights": prints(saved.circumstances.weights),
        "inputs": prints(saved.circumstances.inputs),
        "arguments": saved.circumstances.arguments,
        "summed": saved.summed,
        "tensors": {key: kind for kind, key in known.items()},
    }
    text = json.dumps(contents, separators=(",", ":"))
    _write_safetensors(
        tensors, {KEY: text, DIGEST: hashlib.sha256(text.encode()).hexdigest()}, file
    )


def _write_safetensors(
    tensors: dict[str, Tensor], metadata: dict[str, str], file: BinaryIO
) -> None:
    """Stream to an open file. `save_file` needs a named one, and `save` copies every tensor."""
    keys = sorted(tensors, key=lambda key: -tensors[key].element_size())  # so that each is aligned
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key in keys:
        values = tensors[key]
        start, end = end, end + values.nbytes
        dtype = NATIVE[values.dtype]
        entries[key] = {"dtype": dtype, "shape": values.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > JSON_LIMIT:  # nothing could read it
        raise SafetensorError(f"its list of calls is past the limit of {JSON_LIMIT:,} bytes")
    file.write(len(header).to_bytes(8, "little") + header)
    for key in keys:
        file.write(bytes_of(tensors[key]).numpy().data)


def read_trace(name: str | os.PathLike[str]) -> Saved:
    """The tensors are checked against their digests, and stay mapped from the file."""
    path = Path(name).expanduser()
    if not is_trace(path):
        what = "it is empty" if not path.stat().st_size else "helpers.trace writes one"
        raise InputError(f"{path}: is not a trace; {what}")
    read_header(path)  # it says what is wrong with a file that is cut short
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            contents = parse_object(text := metadata[KEY].encode(), f"{path}: is a damaged trace")
            if contents["format"] > FORMAT:
                raise InputError(
                    f"{path}: is a trace of format {contents['format']}, and this release reads "
                    f"format {FORMAT}; upgrade kernel-casebook"
                )
            if hashlib.sha256(text).hexdigest() != metadata[DIGEST]:
                raise ValueError("its metadata has changed since it was written")
            return _from_json(contents, file.get_tensor)
    except InputError:
        raise
    except (SafetensorError, LookupError, TypeError, ValueError, AttributeError, RuntimeError) as e:
        cause = f"it lacks {e}" if isinstance(e, KeyError) else e
        raise InputError(f"{path}: is a damaged trace: {cause}") from e


def _run_as_json(run: SavedRun, put: Callable[[str, Tensor], str]) -> dict[str, Any]:
    def side(call: Call, given: bool) -> dict[str, Any]:
        found = {}
        for path, values in (run.given if given else run.made).get(call, {}).items():
            name = f"{'given to ' * given}{call.module}{'.grad.' * call.backward}{path}"
            found[path] = {"values": put(name, values)}
            if (gain := run.gains.get(((call, path), given))) is not None:
                found[path]["gain"] = put("gain", gain)
        return found

    calls = [
        {
            "call": call,
            "caller": run.caller[call],
            "dtypes": sorted(map(dtype_name, run.dtypes.get(call, ()))),
            "given": side(call, True),
            "made": side(call, False),
        }
        for call in run.made
    ]
    decisions = [
        [before, *map(put, ("scores", "picked", "noise"), (*choice, noise))]
        for choice, before, noise in run.decisions
    ]
    return {
        "modules": sorted(run.modules),
        "gradients": run.has_gradients,
        "calls": calls,
        "decisions": decisions,
        "parameters": {name: [put(name, x), *at] for name, (x, at) in run.parameters.items()},
        "absent": sorted(run.absent),
        "kept_inside": sorted(run.kept_inside),
        "overwrote": [[*place, known] for place, known in run.overwrote.items()],
    }


def _from_json(contents: dict[str, Any], stored: Callable[[str], Tensor]) -> Saved:
    @cache
    def get(key: str) -> Tensor:
        dtype, shape, digest = contents["tensors"][key]
        if digest_of(values := stored(key)) != digest:
            raise ValueError(f"the values of {key} have changed since it was written")
        if values.dtype == _dtype(dtype):
            return values.reshape(shape)
        whole = torch.empty(shape, dtype=_dtype(dtype))  # the bytes may not be aligned for it
        bytes_of(whole).copy_(values)
        return whole

    def prints(found: dict[str, Any]) -> dict[str, Fingerprint]:
        return {
            name: Fingerprint(_dtype(dtype), tuple(shape), digest, get(sample))
            for name, (dtype, shape, digest, sample) in found.items()
        }

    if not (runs := [_run_from_json(run, get) for run in contents["runs"]]):
        raise ValueError("it holds no run")
    weights, inputs = prints(contents["weights"]), prints(contents["inputs"])
    circumstances = Circumstances(contents["environment"], weights, inputs, contents["arguments"])
    return Saved(runs, circumstances, contents["summed"])


def _run_from_json(fields: dict[str, Any], get: Callable[[str], Tensor]) -> SavedRun:
    run = SavedRun(set(fields["modules"]), fields["gradients"])
    for entry in fields["calls"]:
        call = Call(*entry["call"])
        run.caller[call] = entry["caller"] and Call(*entry["caller"])
        if not call.backward:
            run.dtypes[call] = set(map(_dtype, entry["dtypes"]))
        for given, side, name in ((True, run.given, "given"), (False, run.made, "made")):
            side[call] = {path: get(keys["values"]) for path, keys in entry[name].items()}
            for path, keys in entry[name].items():
                if "gain" in keys:
                    gain = run.gains[(call, path), given] = get(keys["gain"])
                    if gain.shape != (2, 1 + len(as_rows(side[call][path]))):
                        raise ValueError(f"the gain of {keys['values']} does not fit it")
    if MODEL not in run.made:
        raise ValueError("it lacks the model's own call")
    for before, scores, picked, noise in fields["decisions"]:
        run.decisions.append(Decision(Choice(get(scores), get(picked)), Call(*before), get(noise)))
    for name, (key, call, path) in fields["parameters"].items():
        run.parameters[name] = get(key), (Call(*call), path)
    run.absent = {(Call(*call), path) for call, path in fields["absent"]}
    run.kept_inside = set(fields["kept_inside"])
    run.overwrote = {(Call(*call), path): known for call, path, known in fields["overwrote"]}
    return run


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"this torch has no dtype {name}")
    return dtype
