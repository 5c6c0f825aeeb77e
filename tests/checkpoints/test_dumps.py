"""`casebook compare`, on files written by safetensors, NumPy and torch."""

import json
import os
import pickle
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from helpers.cli import main


def numpy_writer(save, change=np.asarray):
    def write(tensors, path):
        with open(path, "wb") as file:
            save(file, **{key: change(value.numpy()) for key, value in tensors.items()})

    return write


WRITERS = {
    "safetensors": save_file,
    "pt": torch.save,
    "old-pt": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "numpy-in-pt": lambda tensors, path: torch.save(
        {k: v.numpy() for k, v in tensors.items()}, path
    ),
    "npz": numpy_writer(np.savez),
    "big-endian-npz": numpy_writer(
        np.savez_compressed, lambda a: a.astype(a.dtype.newbyteorder(">"), order="F")
    ),
}
TENSORS = {"w": torch.arange(6.0).reshape(2, 3), "ids": torch.tensor([4, 5]), "none": torch.ones(0)}


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_file(TENSORS, "good")

    def compare(*arguments):
        return main(["compare", *arguments]), *capsys.readouterr()

    return compare


@pytest.mark.parametrize("name", ["dump.bin", "dump.safetensors"])
@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_answer(compare, kind, name):
    WRITERS[kind](TENSORS, name)
    assert compare(name, "good")[0] == 0
    changed = TENSORS["w"].clone()
    changed[1, 0] += 0.5
    WRITERS[kind](TENSORS | {"w": changed}, name)
    status, out, _ = compare(name, "good", "--json")
    keys = json.loads(out)["keys"]
    assert status == 1 and keys["ids"]["status"] == "equal"
    assert (keys["w"]["max_abs"], keys["w"]["first_mismatch"]) == (0.5, [1, 0])
    assert compare(name, "good", "--tolerance", "0.07")[0] == 0  # 0.5 / sqrt(55) is 0.067
    assert compare(name, "good", "--tolerance", "0.06")[0] == 1


def test_missing_keys_shapes_and_dtypes_are_said(compare):
    torch.save({"w": TENSORS["w"].bfloat16(), "ids": torch.ones(1, 2), "a\nb": torch.ones(1)}, "a")
    status, out, _ = compare("a", "good")
    assert status == 1 and len(out.splitlines()) == 5
    for part in ("bfloat16 against float32", "(1, 2) against (2,)", "a\\nb: only in a", "in good"):
        assert part in out


def test_nested_entries_get_dotted_keys_and_text_is_not_passed_over_silently(compare):
    def state(step):
        return {
            "layers": [{"w": torch.eye(2).to_sparse()}],
            "step": step,
            "note": "x",
            "ids": [1, 2],
        }

    torch.save(state(3), "a")
    torch.save(state(np.int64(4)), "b")
    report = json.loads(compare("a", "b", "--json")[1])
    statuses = {key: entry["status"] for key, entry in report["keys"].items()}
    assert statuses == {"layers.0.w": "equal", "step": "differs", "ids": "equal"}
    assert report["not_compared"] == ["note"]


def test_a_tensor_without_a_name_is_paired_with_the_only_other(compare):
    np.save("a.npy", np.asfortranarray(TENSORS["w"].numpy()))
    torch.save(torch.nn.Parameter(TENSORS["w"]), "b.pt")
    save_file({"w": TENSORS["w"]}, "c")
    assert [compare("a.npy", other)[0] for other in ("b.pt", "c", "good")] == [0, 0, 1]


def test_nan_is_never_within_a_tolerance(compare):
    save_file(TENSORS | {"w": TENSORS["w"] * torch.nan}, "a")
    status, out, _ = compare("a", "good", "--tolerance", "1e9", "--json")
    assert status == 1 and json.loads(out)["keys"]["w"]["rel_l2"] == "inf"


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def write(content):
    return lambda path: path.write_bytes(content)


def looped():
    loop = [torch.ones(1)]
    loop.append(loop)
    return loop


BAD = {
    "does not exist": lambda path: None,
    "not a regular file": lambda path: path.mkdir(),
    "it is empty": write(b""),
    "not a safetensors": write(b"<html>Not found</html>"),
    "Git LFS pointer": write(b"version https://git-lfs.github.com/spec/v1\n"),
    "holds no tensors": lambda path: torch.save({"note": "text"}, path),
    "could run code, as it names": lambda path: torch.save({"w": MakesAFolder()}, path),
    "mkdir": write(pickle.dumps(MakesAFolder(), protocol=2)),
    "pickled Python objects": lambda path: np.save(path, np.array([MakesAFolder()])),
    "not a kind of number": lambda path: np.save(path, np.array(["text"])),
    "both called a.b": lambda path: torch.save({"a.b": 1, "a": {"b": 2}}, path),
    "meta tensor": lambda path: torch.save(torch.ones(2, device="meta"), path),
    "nested too deeply": lambda path: torch.save(looped(), path),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_one_line_and_nothing_in_it_runs(compare, tmp_path, cause):
    np.save("one.npy", np.ones(2))
    BAD[cause](tmp_path / "bad.npy")
    status, out, err = compare("bad.npy", "one.npy")
    assert (status, out, err.count("\n")) == (2, "", 1) and "bad.npy: " in err and cause in err
    assert not (tmp_path / "ran").exists() and "weights_only" not in err


@pytest.mark.parametrize("kind", WRITERS)
def test_a_cut_file_gets_one_line(compare, tmp_path, kind):
    WRITERS[kind](TENSORS, "whole")
    data = (tmp_path / "whole").read_bytes()
    for size in [len(data) - 1, *random.Random(0).sample(range(len(data)), 25)]:
        (tmp_path / "cut").write_bytes(data[:size])
        status, _, err = compare("cut", "good")
        assert status == 2 and err.count("\n") == 1 and "cut: " in err, size


def test_layers_are_listed_by_number_and_text_in_an_npz_is_named(tmp_path, capsys):
    arrays = {key: np.ones(2) for key in ("head", "layers.10.a", "layers.2.b", "layers.2.a")}
    np.savez(file := tmp_path / "a.npz", prompt="hello", raw=b"x", **arrays)
    assert main(["compare", str(file), str(file), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["keys"]) == ["layers.2.a", "layers.2.b", "layers.10.a", "head"]
    assert report["not_compared"] == ["prompt", "raw"]


def test_the_first_difference_is_on_top_and_layers_are_in_order(compare):
    right = {f"layers.{n}": torch.ones(2) for n in range(12)} | {"head": torch.ones(2)}
    right["embed"] = torch.ones(2)
    torch.save(right, "b")
    torch.save(right | dict.fromkeys(["head", "layers.10", "layers.2"], torch.zeros(2)), "a")
    top, *lines, _ = compare("a", "b")[1].splitlines()
    assert top == "first difference: layers.2"
    assert [line.split()[1] for line in lines] == [f"{key}:" for key in ["embed", *right][:-1]]
    assert json.loads(compare("a", "b", "--json")[1])["first_difference"] == "layers.2"


def test_a_mask_hides_no_error_from_a_tolerance(compare):
    right = torch.tensor([torch.finfo(torch.float32).min, 1.0, 2.0])
    for name, last in [("b", 2.0), ("near", 2.000001), ("far", 7.0)]:
        torch.save(torch.cat([right[:2], torch.tensor([last])]), name)
    assert [compare(name, "b", "--tolerance", "1e-5")[0] for name in ("near", "far")] == [0, 1]


def test_nan_in_both_files_is_said_and_nothing_else_does_not_pass(compare):
    torch.save({"some": torch.tensor([1.0, torch.nan])}, "some")
    torch.save({"all": torch.full((2,), torch.nan)}, "all")
    torch.save({"none": torch.ones(0)}, "none")
    assert [compare(name, name)[0] for name in ("some", "all", "none")] == [0, 1, 2]
    assert "1 value NaN in both" in compare("some", "some")[1]


@pytest.mark.parametrize("rest", [0.0, torch.inf, complex(torch.nan, 0)])
def test_nan_beside_padding_or_infinity_does_not_pass_either(compare, rest):
    torch.save({"cache": torch.tensor([torch.nan, rest]), "w": torch.ones(2)}, "a")
    status, out, _ = compare("a", "a", "--json")
    assert status == 1 and json.loads(out)["keys"]["cache"]["status"] == "nan"


def test_a_tolerance_does_not_excuse_other_token_ids(compare):
    for name, last in [("a", 50_000), ("b", 50_001)]:
        torch.save({"ids": torch.tensor([40_000, last])}, name)
    assert compare("a", "b", "--tolerance", "0.01")[0] == 1
