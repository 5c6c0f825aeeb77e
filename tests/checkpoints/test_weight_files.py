"""Which files are read, judged against from_pretrained itself."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from helpers import load_weight
from helpers.checkpoints.audit import audit
from helpers.checkpoints.hub import is_hub_id, open_checkpoint
from helpers.checkpoints.pretrained import pretrained, tokenizer_of
from helpers.checkpoints.reader import INDEX, SINGLE, Checkpoint
from helpers.cli import main
from helpers.runtime.errors import InputError

GGUF = Path(__file__).with_name("fixtures") / "undecoded/model.gguf"
UP = "model.layers.0.mlp.up_proj"
SHARDED = {"max_shard_size": "2KB"}


def save(folder, **options):
    """Save a new model. Each call gives other weights."""
    sizes = dict(hidden_size=8, intermediate_size=16, num_attention_heads=1)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes))
    model.save_pretrained(folder, **options)
    return model.state_dict()


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def name_weights(folder, name):
    edit(folder / "config.json", lambda config: config.update(transformers_weights=name))


def single_then_shards(folder):
    save(folder), save(folder, **SHARDED)
    return ["conflicting-files"]


def shards_then_single(folder):
    save(folder, **SHARDED), save(folder)
    return []


def a_file_that_the_config_names(folder):
    save(folder / "newer"), save(folder), name_weights(folder, f"newer/{SINGLE}")
    return []


def an_index_that_the_config_names(folder):
    save(folder, **SHARDED), (folder / INDEX).rename(folder / f"new.{INDEX}")
    save_file(save(folder / "old"), folder / SINGLE), name_weights(folder, f"new.{INDEX}")
    return []


def shards_among_leftovers(folder):
    save(folder, **SHARDED)
    stale = save(folder / "old")
    for name in ("consolidated", "model.fp16", "adapter_model", "model-00001-of-00009"):
        save_file(stale, folder / f"{name}.safetensors")
    torch.save(stale, folder / "pytorch_model.bin")
    return []


def a_second_copy_in_a_later_shard(folder):
    save(folder, **SHARDED)
    last = max(folder.glob("model-*"))
    save_file(load_file(last) | {"model.embed_tokens.weight": torch.randn(8, 8)}, last)
    return ["duplicate-tensor"]


def a_tensor_that_the_index_omits(folder):
    save(folder, **SHARDED)
    edit(folder / INDEX, lambda index: index["weight_map"].pop(f"{UP}.weight"))
    return ["unindexed-tensor"]


@pytest.mark.parametrize(
    "arrange",
    [
        single_then_shards,
        shards_then_single,
        a_file_that_the_config_names,
        an_index_that_the_config_names,
        shards_among_leftovers,
        a_second_copy_in_a_later_shard,
        a_tensor_that_the_index_omits,
    ],
)
def test_it_reads_what_from_pretrained_reads(tmp_path, found, arrange):
    codes = arrange(tmp_path)
    served = LlamaForCausalLM.from_pretrained(tmp_path).state_dict()
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.keys() == served.keys()
    assert all(torch.equal(load_weight(checkpoint, name), served[name]) for name in served)
    assert [code for _, code in found(tmp_path)] == codes


def test_the_audit_names_the_files_that_it_left(tmp_path):
    save(tmp_path)
    torch.save({}, tmp_path / "training_args.bin")
    assert audit(tmp_path).unread_files == ()
    save(tmp_path, variant="fp16")
    assert "not read: model.fp16.safetensors\n" in str(audit(tmp_path))


def test_a_sharded_variant_alone_is_read_through_its_index(tmp_path, found):
    state = save(tmp_path, variant="fp16", **SHARDED)
    assert torch.equal(load_weight(tmp_path, UP), state[f"{UP}.weight"])
    max(tmp_path.glob("*.safetensors")).unlink()
    assert [code for _, code in found(tmp_path)] == ["missing-shard"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../x.safetensors", "no file inside the folder"),
        (3, "no file inside the folder"),
        ("x.bin", "PyTorch pickle"),
        ("x.safetensors", "does not exist"),
    ],
)
def test_a_bad_name_in_the_config_does_not_fall_back(written, name, cause):
    with pytest.raises(InputError, match=cause):
        Checkpoint(written({"m.weight": torch.ones(1)}, transformers_weights=name))


@pytest.mark.parametrize("give", ["the file", "its folder", "a renamed file"])
@pytest.mark.parametrize("kind", ["zipped", "legacy", "GGUF"])
def test_other_kinds_of_file_are_named(tmp_path, capsys, kind, give):
    name = "model.gguf" if kind == "GGUF" else "pytorch_model.bin"
    path = tmp_path / (SINGLE if give == "a renamed file" else name)
    torch.save({"m.weight": torch.ones(1)}, path, _use_new_zipfile_serialization=kind == "zipped")
    if kind == "GGUF":
        shutil.copy(GGUF, path)
    target, cause = path if give == "the file" else tmp_path, "GGUF" if kind == "GGUF" else "pickle"
    with pytest.raises(InputError, match=f"is a .*{cause}"):
        load_weight(target, "m")
    assert main(["audit", str(target)]) == 2 and f" {cause}" in capsys.readouterr().err


def test_a_stray_file_does_not_stand_in_for_a_pickle(tmp_path):
    save_file({"m.weight": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match="it is an adapter"):
        load_weight(tmp_path, UP)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"from_pretrained would read pytorch_model\.bin"):
        load_weight(tmp_path, "m")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that a mock hub serves as team/model. It treats team/gated as gated."""
    folder = tmp_path / "served"
    folder.mkdir()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            status, error, body = 404, "EntryNotFound", b""
            if "team/gated" in self.path:
                status, error = 401, "GatedRepo"
            elif "/tree/" in self.path:
                files = [dict(type="file", path=p.name, size=1, oid="0") for p in folder.iterdir()]
                status, body = 200, json.dumps(files).encode()
            elif (folder / name).is_file():
                status, body = 200, (folder / name).read_bytes()
            self.send_response(status)
            tag = hashlib.sha256(body).hexdigest()  # huggingface_hub 2 insists on a digest
            headers = {"ETag": tag, "X-Repo-Commit": "0" * 40, "Content-Length": len(body)}
            for key, value in (headers | ({} if body else {"X-Error-Code": error})).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield folder
        server.shutdown()


@pytest.mark.parametrize("arrange", [single_then_shards, an_index_that_the_config_names])
def test_the_hub_gives_the_same_files(hub, arrange):
    arrange(hub)
    fetched = open_checkpoint("team/model", lambda name: name.startswith(UP))
    assert torch.equal(load_weight(fetched, UP), load_weight(hub, UP))
    assert len(list(fetched.folder.glob("*.safetensors"))) == 1


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["config.json", "pytorch_model.bin"], r"pytorch_model\.bin is a PyTorch pickle"),
        (["q4.gguf"], r"q4\.gguf is a GGUF file"),
        ([SINGLE], r"has no config\.json"),
    ],
)
def test_a_repository_of_other_files_is_named(hub, files, cause):
    for name in files:
        (hub / name).write_text("{}")
    with pytest.raises(InputError, match=cause):
        open_checkpoint("team/model", bool)


def test_a_failed_listing_of_the_repository_is_quoted(hub, monkeypatch):
    def refuse(_):
        raise TimeoutError("too slow")

    monkeypatch.setattr("huggingface_hub.list_repo_files", refuse)
    with pytest.raises(InputError, match=r"no config\.json; could not list its files: .*too slow"):
        open_checkpoint("team/model", bool)


@pytest.mark.parametrize("name", ["./team/model", "a/b/c", "team/.model", "team/", "a b", ""])
def test_a_path_is_no_hub_id(name):
    assert not is_hub_id(name) and is_hub_id("gpt2") and is_hub_id("Team-1/model_v0.5")


@pytest.mark.parametrize("load", [lambda n: open_checkpoint(n, bool), pretrained, tokenizer_of])
def test_every_way_to_the_hub_says_that_a_repository_is_gated(hub, load):
    with pytest.raises((InputError, OSError), match=r"is gated|a gated repo"):
        load("team/gated")
