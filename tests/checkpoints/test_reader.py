import json
import os

import pytest
import torch
from safetensors.torch import save, save_file

from helpers import compare
from helpers.checkpoints.reader import INDEX, Checkpoint
from helpers.checkpoints.shards import DTYPES
from helpers.errors import InputError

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
