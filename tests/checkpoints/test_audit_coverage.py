"""The audit accounts for every tensor, and gives no all-clear for what it did not examine."""

import json

import pytest
import torch
from safetensors.torch import load_file

from helpers import compare, load_weight
from helpers.checkpoints.audit import audit
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.weights import as_nvfp4, find_module
from helpers.cli import main
from helpers.runtime.errors import InputError
from helpers.systems.deepseek_v4.w4a4 import swizzle

MLP = "model.layers.0.mlp"
DOWN, UP, STACK = f"{MLP}.down_proj", f"{MLP}.up_proj", f"{MLP}.experts.down_proj"
FP8 = torch.float8_e4m3fn
GROUPS = {"g": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8}}}


def leave_plain(copy, module):
    copy.tensors = {k: v for k, v in copy.tensors.items() if not k.startswith(module)}
    inner = json.loads((copy.folder / "config.json").read_text())["intermediate_size"]
    copy.tensors[f"{module}.weight"] = torch.ones(inner, 32).bfloat16()


def test_every_tensor_is_in_the_json(real_export, capsys):
    assert main(["audit", str(real_export), "--json"]) == 0
    report, names = (
        json.loads(capsys.readouterr().out),
        load_file(real_export / "model.safetensors"),
    )
    assert report["tensors"] == len(names) and report["ok"]
    assert all(n in report["other_tensors"] or n.startswith((*report["modules"],)) for n in names)


def test_tensors_of_unknown_names(written):
    tensors = {"a.weight": torch.ones(2), "a.bias": torch.ones(2), "mixer.A_log": torch.ones(2)}
    tensors |= {"odd.table": torch.ones(2, 2).to(FP8), "odd.words": torch.ones(2, 2).int()}
    tensors |= {"odd.lut": torch.ones(2, 2).to(FP8), "odd.lut_scale": torch.full((1,), 3.0)}
    result = audit(folder := written(tensors))
    unknown = dict.fromkeys(["odd.table", "odd.words"], "unknown")
    assert result.modules == {"a": "fp32", "odd.lut": "fp8-tensor"} | unknown
    assert result.other_tensors == {"a.bias": "fp32", "mixer.A_log": "fp32"}
    assert "mixer.A_log" in str(result) and "7 tensors: 5 weights and scales, 2" in str(result)
    assert load_weight(folder, "odd.lut").tolist() == [[3, 3], [3, 3]]
    with pytest.raises(InputError, match="no weight of a known format"):
        load_weight(folder, "odd.table")


@pytest.mark.parametrize("tensors", [{}, {"x": torch.ones(1)}, {"m.B": torch.ones(2, 2).int()}])
def test_nothing_examined_is_no_all_clear(written, capsys, tensors):
    assert not audit(written(tensors)).ok and main(["audit", str(written(tensors))]) == 2
    assert "nothing was examined" in capsys.readouterr().out


def test_packed_formats_are_never_read_as_numbers(undecoded_export, found):
    result = audit(undecoded_export)
    assert result.modules[DOWN] == "unknown" and found(undecoded_export) == []
    assert "7 in an unknown format" in str(result)
    with pytest.raises(InputError, match="unknown format"):
        load_weight(undecoded_export, DOWN)


@pytest.mark.parametrize("damage", ["missing-scale", "non-finite-scale"])
def test_what_can_be_checked_in_a_packed_format(undecoded_export, copy_of, found, damage):
    copy = copy_of(f"undecoded/{undecoded_export.name}")
    endings = ("weight_scale", "_weight_scale", "scales", "SCB", "weight.absmax")
    (name,) = {f"{DOWN}.{ending}" for ending in endings} & copy.tensors.keys()
    scale = copy.tensors.pop(name)
    if damage == "non-finite-scale":
        copy.tensors[name] = torch.full(scale.shape, torch.nan)
    assert found(copy.save()) == [(DOWN, damage)]


@pytest.mark.parametrize("lost", ["the config", "the state"])
def test_nf4_in_bfloat16_is_known_by_either_sign(copy_of, lost):
    copy = copy_of("undecoded/bitsandbytes-nf4")
    if lost == "the config":
        (copy.folder / "config.json").unlink()
    else:
        copy.tensors = {k: v for k, v in copy.tensors.items() if ".weight." not in k}
    with pytest.raises(InputError, match="unknown format"):
        load_weight(copy.save(), DOWN)


@pytest.mark.parametrize("name", ["compressed-tensors-int4", "modelopt-int8", "torchao-int8"])
def test_a_layer_left_out_of_an_integer_checkpoint(copy_of, found, name):
    leave_plain(copy := copy_of(f"undecoded/{name}"), UP)
    assert found(copy.save()) == [(UP, "stored-plain")]


def test_an_ignored_layer_that_is_packed(copy_of, found):
    copy = copy_of("undecoded/compressed-tensors-int4")
    copy.configure(ignore=["lm_head", UP])
    assert found(copy.folder) == [(UP, "stored-quantised")]


def test_settings_that_are_not_interpreted_are_reported(copy_of):
    assert "as gptq settings are not interpreted" in str(audit(copy_of("undecoded/gptq").folder))
    assert audit(copy_of("modelopt-nvfp4").folder).skipped == ()


@pytest.mark.parametrize("status", ["compressed", "frozen", "calibration"])
def test_the_status_excuses_nothing(copy_of, found, status):
    copy = copy_of("compressed-tensors-fp8")
    copy.configure(quantization_status=status)
    assert found(copy.folder) == []
    leave_plain(copy, UP)
    del copy.tensors[f"{DOWN}.weight_scale"]
    assert found(copy.save()) == [(DOWN, "missing-scale"), (UP, "stored-plain")]


@pytest.mark.parametrize("format", ["dense", "float-quantized"])
def test_a_checkpoint_saved_without_compression(copy_of, found, format):
    copy = copy_of("compressed-tensors-bf16-frozen")
    copy.configure(format=format)
    assert found(copy.folder) == []
    leave_plain(copy, UP)
    copy.tensors[f"{DOWN}.weight_scale"].fill_(torch.nan)
    assert found(copy.save()) == [(DOWN, "non-finite-scale"), (UP, "missing-scale")]


def test_two_weights_in_one_module_and_a_cache_scale(copy_of, found):
    copy, attention = copy_of("compressed-tensors-nvfp4"), "model.layers.0.self_attn"
    copy.tensors[f"{DOWN}.weight"] = torch.ones(32, 160)
    copy.tensors |= {f"{attention}.k_scale": torch.zeros(1), f"{attention}.v_scale": torch.ones(1)}
    assert found(copy.save()) == [(DOWN, "duplicate-tensor"), (attention, "zero-scale")]


@pytest.mark.parametrize(
    "name", ["experts.gate_up_proj", "experts.w13_weight", "experts.w2", "moe.input_linear.weight"]
)
@pytest.mark.parametrize(
    ("section", "key", "pattern"),
    [
        ({"quant_method": "mxfp4"}, "modules_to_not_convert", MLP),
        ({"quant_method": "fp8"}, "modules_to_not_convert", MLP),
        ({"quant_algo": "NVFP4"}, "exclude_modules", f"{MLP}*"),
        ({"config_groups": GROUPS}, "ignore", "re:.*mlp"),
    ],
)
def test_stacked_experts_left_plain(written, found, name, section, key, pattern):
    innocent = ["mixer.conv1d.weight", "pos_embed", f"{MLP}.experts.down_proj_bias"]
    tensors = {one: torch.ones(2, 32, 32).bfloat16() for one in [f"{MLP}.{name}", *innocent]}
    module = f"{MLP}.{name}".removesuffix(".weight")
    assert found(written(tensors, quantization_config=section)) == [(module, "stored-plain")]
    assert found(written(tensors, quantization_config=section | {key: [pattern]})) == []


def test_an_engines_joined_experts_have_a_scale_for_each_half(written, found):
    tensors = {"experts.w13_weight": torch.ones(2, 4, 3).to(FP8)}
    assert found(written(tensors)) == [("experts.w13_weight", "missing-scale")]
    tensors["experts.w13_weight_scale"] = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    weight = load_weight(written(tensors), "experts.w13_weight")
    assert weight[..., 0].tolist() == [[1, 1, 2, 2], [3, 3, 4, 4]]


def test_transposed_experts(copy_of, found):
    copy = copy_of("modelopt-nvfp4-stacked")
    copy.tensors[f"{STACK}_weight_scale"].view(torch.uint8)[1, 2, 5] = 0
    assert found(copy.save()) == [(STACK, "zero-scale")]
    copy.tensors[STACK][1, 16:24, 5] = 0
    assert found(copy.save()) == []
    copy.tensors[f"{STACK}_weight_scale"] = copy.tensors[f"{STACK}_weight_scale"][:, :3].clone()
    assert found(copy.save()) == [(STACK, "misshapen-scale")]


def test_swizzled_scales_are_judged_without_their_padding(copy_of, found):
    copy = copy_of("torchao-nvfp4")
    packed = as_nvfp4(find_module(Checkpoint(copy.folder), DOWN))
    assert compare(packed.decode(), load_weight(copy.folder, DOWN)).equal
    packed.scales.view(torch.uint8)[130, 5] = 0
    copy.tensors[f"{DOWN}._weight_scale"] = swizzle(packed.scales).view(64, 32)
    assert "has 1 zero value" in audit(copy.save()).findings[0].message
    copy.tensors[f"{DOWN}._weight_qdata"][130, 40:48] = 0
    assert found(copy.save()) == []
    copy.tensors[f"{DOWN}._weight_scale"] = packed.scales  # the metadata still says swizzled
    assert found(copy.save()) == [(DOWN, "misshapen-scale")]


def test_one_harmful_zero_scale_among_many_harmless(written, found):
    tensors = {"m.weight": torch.zeros(999, 4).to(FP8), "m.weight_scale": torch.zeros(999, 1)}
    assert found(written(tensors)) == []
    tensors["m.weight"].view(torch.uint8)[500, 3] = 1
    assert found(written(tensors)) == [("m", "zero-scale")]
