import json
import re

import pytest
import torch
from safetensors.torch import save_file

from helpers.checkpoints.audit import audit
from helpers.checkpoints.reader import INDEX
from helpers.checkpoints.shards import Entry
from helpers.cli import main
from helpers.systems.deepseek_v4.samples import MODELOPT_EXPORT

LAYER = "model.layers.0"
DOWN, KEY = f"{LAYER}.mlp.down_proj", f"{LAYER}.self_attn.k_proj"
FP8 = torch.float8_e4m3fn


def test_real_exports_are_sound_and_named(real_export, decoded_module, found):
    format = re.search("nvfp4|mxfp.|bf16|fp8(-[a-z]+)?", real_export.name)[0]
    format = {"fp8": "fp8-tensor", "fp8-dynamic": "fp8-channel"}.get(format, format)
    result = audit(real_export)
    assert result.modules[decoded_module] == format and found(real_export) == [] and result.ok
    assert "unknown" not in result.modules.values()


def test_the_command_on_modelopts_deepseek_export(capsys):
    assert main(["audit", str(MODELOPT_EXPORT), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [(f["module"], f["code"]) for f in report["findings"]] == [
        (f"model.layers.{layer}.attn.wo_a", "stored-plain") for layer in range(3)
    ]
    assert [report["modules"][f"{LAYER}.attn.wo_{x}"] for x in "ab"] == ["bf16", "nvfp4"]


def test_the_command_prints_the_report_with_its_versions(capsys):
    report = audit(MODELOPT_EXPORT)
    main(["audit", str(MODELOPT_EXPORT), "--json"])
    written = json.loads(capsys.readouterr().out)
    documented = {
        "modules",
        "findings",
        "tensors",
        "other_tensors",
        "unread_files",
        "skipped",
        "ok",
    }
    assert written == json.loads(report.to_json()) and written.keys() >= documented
    assert f"versions: torch {written['versions']['torch']}" in str(report)


def set_first(value):
    def change(scale):
        numbers = scale.float()
        numbers.view(-1)[0] = value
        return numbers.to(scale.dtype)

    return change


SCALES = [
    ("modelopt-nvfp4", "weight_scale"),
    ("modelopt-nvfp4", "weight_scale_2"),
    ("compressed-tensors-nvfp4", "weight_global_scale"),
    ("compressed-tensors-fp8-dynamic", "weight_scale"),
    ("compressed-tensors-fp8-block", "weight_scale"),
    ("modelopt-fp8-block", "weight_scale"),
    ("transformers-fp8-block", "weight_scale_inv"),
    ("torchao-nvfp4", "_weight_scale"),
    ("torchao-nvfp4", "_weight_per_tensor_scale"),
    ("torchao-fp8-channel", "_weight_scale"),
]
DAMAGE = {
    "missing-scale": None,
    "misshapen-scale": lambda scale: torch.ones(3, 7).to(scale.dtype),
    "zero-scale": set_first(0),
    "negative-scale": set_first(-1),
    "non-finite-scale": set_first(torch.nan),
}


@pytest.mark.parametrize(("name", "suffix"), SCALES)
@pytest.mark.parametrize("code", DAMAGE)
def test_one_damaged_scale_is_one_finding(copy_of, name, suffix, code, found):
    copy = copy_of(name)
    scale = copy.tensors.pop(f"{DOWN}.{suffix}")
    if DAMAGE[code]:
        copy.tensors[f"{DOWN}.{suffix}"] = DAMAGE[code](scale)
    assert found(copy.save()) == [(DOWN, code)]


def test_exponent_and_input_scales(copy_of, found):
    copy = copy_of("modelopt-mxfp4")
    copy.tensors[f"{DOWN}.weight_scale"][3, 1] = 255
    assert found(copy.save()) == [(DOWN, "non-finite-scale")]
    copy = copy_of("modelopt-fp8-tensor")
    copy.tensors[f"{DOWN}.input_scale"].fill_(torch.inf)
    del copy.tensors[f"{KEY}.input_scale"]
    assert found(copy.save()) == [(DOWN, "non-finite-scale"), (KEY, "missing-scale")]


def test_a_zero_scale_over_zero_weights_is_sound(copy_of, found):
    copy = copy_of("modelopt-nvfp4")
    copy.tensors[f"{DOWN}.weight_scale"].view(torch.uint8)[5, 2] = 0
    copy.tensors[f"{DOWN}.weight"][5, 16:24] = 0x80
    assert found(copy.save()) == []


@pytest.mark.parametrize(("name", "suffix"), SCALES[1:3])
def test_fused_layers_share_a_global_scale(copy_of, name, suffix, found):
    copy = copy_of(name)
    for module in (KEY, f"{LAYER}.mlp.up_proj", DOWN):
        copy.tensors[f"{module}.{suffix}"] *= 1.01
    code = "fused-scale-mismatch"
    assert found(copy.save()) == [(f"{LAYER}.mlp.up_proj", code), (KEY, code)]


@pytest.mark.parametrize(
    "pattern", [DOWN, "*.down_proj", f"{LAYER}.mlp.down*", "layers.0.mlp.down_proj"]
)
def test_excluded_but_quantised(copy_of, pattern, found):
    copy = copy_of("modelopt-nvfp4")
    copy.configure("hf_quant_config.json", exclude_modules=["lm_head", pattern, "model.layers.00"])
    assert found(copy.folder) == [(DOWN, "stored-quantised")]


def test_compressed_tensors_ignore_list(copy_of, found):
    copy = copy_of("compressed-tensors-fp8")
    copy.configure(ignore=["re:.*down_proj$"])
    assert found(copy.folder) == [("lm_head", "stored-plain"), (DOWN, "stored-quantised")]


def test_mixed_precision_keys_may_name_a_parent(copy_of, found):
    copy = copy_of("modelopt-nvfp4")
    layers = {f"{LAYER}.mlp": "NVFP4", f"{LAYER}.self_attn": "NVFP4", KEY: "FP8"}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    copy.configure("hf_quant_config.json", quant_algo="MIXED_PRECISION", quantized_layers=layers)
    assert found(copy.folder) == [(KEY, "format-mismatch")]


def test_modules_excluded_from_nvfp4_may_stay_fp8(written, found):
    tensors = {
        "layers.0.attn.wo_a.weight": torch.ones(130, 4).to(FP8),
        "layers.0.attn.wo_a.scale": torch.ones(2, 1).to(torch.float8_e8m0fnu),
        "layers.0.ffn.gate.weight": torch.ones(2, 4),
        "head.weight": torch.ones(2, 4),
    }
    base = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    mixed = base | {"quant_algo": "MIXED_PRECISION", "ignore": ["*.attn.*"], "quantized_layers": {}}
    for section in (base, mixed):
        assert found(written(tensors, quantization_config=section)) == []
    assert found(written(tensors, model_type="x")) == [("layers.0.attn.wo_a", "stored-quantised")]


@pytest.mark.parametrize(
    "tensors",
    [
        {"m.qweight": torch.ones(2, 2).int(), "m.scales": torch.ones(2)},
        {"m.weight_packed": torch.ones(2, 2).int(), "m.weight_scale": torch.ones(2, 1)},
        {"m.weight": torch.ones(2, 8).char(), "m.weight_scale": torch.ones(2, 1)},
        {"m.weight": torch.ones(16, 1).byte(), "m.weight.absmax": torch.ones(1)},
        {"m.weight": torch.ones(2, 8).byte(), "m.weight_scale": torch.ones(2, 1)}
        | {"m.weight_scale_2": torch.ones(())},
    ],
    ids=["gptq", "int4", "int8", "bitsandbytes", "w4a8-awq"],
)
def test_other_formats_are_unknown_and_no_finding(written, tensors):
    result = audit(written(tensors, quantization_config={"quant_method": "other"}))
    assert result.modules == {"m": "unknown"} and not result.findings
    assert "1 in an unknown format" in str(result)


def test_a_scale_without_a_quantised_weight(written, found):
    tensors = {"a.weight": torch.ones(2, 2), "a.weight_scale": torch.ones(1)}
    folder = written(tensors | {"b.weight_scale": torch.ones(1), "norm.scale": torch.zeros(2)})
    assert found(folder) == [("a", "unused-scale"), ("b", "missing-tensor")]


def test_what_the_index_promises(copy_of, found):
    copy = copy_of("modelopt-nvfp4")
    places = dict.fromkeys(copy.tensors, "model.safetensors")
    places[f"{KEY}.weight_scale"] = "gone.safetensors"
    del places["model.norm.weight"], copy.tensors[f"{DOWN}.weight_scale_2"]
    (copy.save() / INDEX).write_text(json.dumps({"weight_map": places}))
    assert found(copy.folder) == [
        ("gone.safetensors", "missing-shard"),
        (DOWN, "missing-tensor"),
        ("model.norm", "unindexed-tensor"),
    ]


def test_numbered_shards_without_an_index(tmp_path, found):
    save_file({"a.weight": torch.ones(1)}, tmp_path / "model-00002-of-00002.safetensors")
    assert found(tmp_path) == [("model-00001-of-00002.safetensors", "missing-shard")]


def test_a_hub_cache_folder_with_a_bom_and_crlf(copy_of, tmp_path, found):
    blobs, snapshot = copy_of("modelopt-nvfp4").folder, tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        if file.suffix == ".json":
            file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    assert found(snapshot) == [] and audit(snapshot).modules[DOWN] == "nvfp4"


def test_packed_codes_are_not_read_and_nothing_is_read_twice_but_a_global_scale(monkeypatch):
    read, raw = [], Entry.raw
    monkeypatch.setattr(Entry, "raw", lambda self, *at: read.append(self) or raw(self, *at))
    audit(MODELOPT_EXPORT)
    large = [entry for entry in read if entry.shape]
    assert len(large) == len(set(large)) and {entry.dtype for entry in large} == {"BF16", "F8_E4M3"}


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.safetensors", None, "truncated"),
        ("config.json", b"{,}", "malformed JSON"),
        ("config.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("config.json", b'{"quantization_config": 3}', "malformed quantisation settings"),
        ("hf_quant_config.json", b'{"quantization": {"exclude_modules": [1]}}', "not a name"),
        ("hf_quant_config.json", b'{"quantization": {"ignore": ["re:("]}}', "malformed"),
        (INDEX, b'{"weight_map": []}', "malformed index"),
    ],
)
def test_a_bad_file_is_exit_2_and_one_line(copy_of, capsys, file, content, cause):
    path = copy_of("modelopt-nvfp4").folder / file
    path.write_bytes(content or path.read_bytes()[:-9])
    assert main(["audit", str(path.parent)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"/{file}: " in line and cause in line


def test_a_tensors_name_cannot_drive_the_terminal(written, capsys):
    assert main(["audit", str(written({"\x1b[2Jx\n.weight": torch.ones(1)}))]) == 0
    assert "\\x1b[2Jx\\n" in capsys.readouterr().out
