import json
import os

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file

from helpers import compare
from helpers.checkpoints.reader import INDEX, Checkpoint
from helpers.checkpoints.shards import DTYPES
from helpers.runtime.errors import InputError

GOOD = save({"a": torch.arange(6.0)})


def with_header(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(64)


def entry(**changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes


def test_it_reads_what_safetensors_writes(tmp_path):
    tensors = {name: torch.rand(3, 5).mul(9).to(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 4)}
    save_file(tensors, tmp_path / "any name.safetensors", metadata={"format": "pt"})
    (tmp_path / "._any name.safetensors").write_bytes(b"a macOS resource fork")
    for path in (tmp_path, tmp_path / "any name.safetensors"):
        checkpoint = Checkpoint(path)
        assert checkpoint.keys() == tensors.keys()
        assert all(compare(checkpoint[name], tensors[name]).same_bits for name in tensors)
    assert checkpoint.entry("U8").raw(12, 99).tolist() == tensors["U8"].flatten()[12:].tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_missing_shard_matters_only_when_asked_for(tmp_path, encoding):
    (tmp_path / "blob").write_bytes(GOOD)
    (tmp_path / "1.safetensors").symlink_to("blob")
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}
    (tmp_path / INDEX).write_text(json.dumps(index, indent=1), encoding, newline="\r\n")
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint["a"].sum() == 15 and "b" in checkpoint
    with pytest.raises(InputError, match=r"2\.safetensors: does not exist"):
        checkpoint["b"]
    with pytest.raises(InputError, match="lacks c, which the index places there"):
        checkpoint["c"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (GOOD[:20], "truncated inside its header"),
        (GOOD[:-1], "truncated: it has"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ((2**40).to_bytes(8, "little") + b"{", "past the limit of 100,000,000"),
        (b"<!DOCTYPE html>", "may not be a safetensors file"),
        (with_header(b"{nope"), "malformed JSON"),
        (with_header(b"[" * 100_000), "nested too deeply"),
        (with_header([]), "not an object"),
        (with_header({"a": entry(shape=[3])}), "does not fit its shape"),
        (with_header({"a": entry(shape=[-2])}), "lacks a valid"),
        (with_header({"a": 1}), "lacks a valid"),
        (with_header({"a": entry(), "b": entry(data_offsets=[4, 12])}), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=rf"model\.safetensors: .*{cause}"):
        Checkpoint(tmp_path)


def laid_out(header, size=8, before=b"", after=b"", encoding="utf-8"):
    text = header if isinstance(header, str) else json.dumps(header)
    text = before + text.encode(encoding) + after
    return len(text).to_bytes(8, "little") + text + bytes(size)


ONE, TWICE = {"a": entry()}, json.dumps(entry())
FILES = {
    "good": laid_out(ONE),
    "padded with spaces": laid_out(ONE, after=b"   "),
    "an empty tensor": laid_out(ONE | {"b": entry(shape=[0], data_offsets=[8, 8])}),
    "trailing byte": laid_out(ONE, size=9),
    "gap at the start": laid_out({"a": entry(data_offsets=[8, 16])}, size=16),
    "gap inside": laid_out(ONE | {"b": entry(data_offsets=[12, 20])}, size=20),
    "shared bytes": laid_out(ONE | {"b": entry()}),
    "unknown dtype": laid_out({"a": entry(dtype="F31")}),
    "number in the metadata": laid_out(ONE | {"__metadata__": {"step": 1}}),
    "list for the metadata": laid_out(ONE | {"__metadata__": []}),
    "byte-order mark": laid_out(ONE, encoding="utf-8-sig"),
    "UTF-16": laid_out(ONE, encoding="utf-16-le"),
    "leading space": laid_out(ONE, before=b" "),
    "padded with zeros": laid_out(ONE, after=bytes(3)),
    "NaN in the JSON": laid_out({"a": entry(note=float("nan"))}),
    "one name twice": laid_out(f'{{"a": {TWICE}, "a": {TWICE}}}'),
    "six bits, of the wrong size": laid_out({"a": entry(dtype="F6_E2M3", shape=[4])}),
}


@pytest.mark.parametrize("kind", FILES)
def test_it_refuses_just_what_safetensors_refuses(tmp_path, kind):
    (path := tmp_path / "model.safetensors").write_bytes(FILES[kind])
    try:
        names = safe_open(path, "pt").keys()
    except SafetensorError:
        with pytest.raises(InputError, match=r"model\.safetensors: "):
            Checkpoint(tmp_path)
    else:
        assert sorted(Checkpoint(tmp_path)) == names


@pytest.mark.parametrize("shard", ["../other.safetensors", "/other.safetensors", 7])
def test_an_index_cannot_lead_out_of_its_folder(tmp_path, shard):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(InputError, match="malformed index"):
        Checkpoint(tmp_path)


def test_folders_that_are_no_checkpoint(tmp_path):
    with pytest.raises(InputError, match="holds no safetensors file"):
        Checkpoint(tmp_path)
    for name in "xy":
        (tmp_path / f"{name}.safetensors").write_bytes(GOOD)
    with pytest.raises(InputError, match=r"holds a, as x\.safetensors does"):
        Checkpoint(tmp_path)
    os.mkfifo(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="not a regular file"):
        Checkpoint(tmp_path)
