"""Our reading of each writer's lists of modules, against that writer's own functions."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from transformers.quantizers.quantizers_utils import should_convert_module

from helpers.checkpoints.quant_config import WholeNames, read_rules
from helpers.checkpoints.reader import Checkpoint

LINES = (Path(__file__).with_name("fixtures") / "patterns.jsonl").read_text().splitlines()
ASKED, *ANSWERS = map(json.loads, LINES)
NAMES = ASKED["names"]
GROUPS = {"g": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8}}}


@pytest.fixture
def left_plain(written):
    def ask(section, names=NAMES, release=transformers.__version__):
        folder = written({}, quantization_config=section, transformers_version=release)
        rules = read_rules(Checkpoint(folder))
        return sorted(name for name in names if rules(name).formats == ("plain",))

    return ask


def answers(ask):
    chosen = [answer for answer in ANSWERS if answer["ask"] == ask]
    assert len(chosen) > 10
    return chosen


def test_compressed_tensors_ignore(left_plain):
    for answer in answers("compressed-tensors ignore"):
        section = {"config_groups": GROUPS, "ignore": answer["list"]}
        assert left_plain(section) == sorted(answer["left"]), answer["list"]


def test_compressed_tensors_order_of_targets():
    for answer in answers("compressed-tensors targets"):
        by_name = [None if best == "Linear" else best for best in answer["best"]]
        assert [WholeNames(answer["list"]).best(name) for name in NAMES] == by_name


def test_modelopts_wildcards_stand_for_the_layers_that_it_left(left_plain):
    for answer in answers("modelopt exclude"):
        section = {"quant_algo": "NVFP4", "exclude_modules": answer["list"]}
        assert left_plain(section) == answer["left"], answer["list"]


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers"])
def test_transformers_list(left_plain, key):
    linear = [name for name in NAMES if "experts" not in name]
    valid = [pattern for pattern in ASKED["patterns"] if not pattern.startswith("*")]
    odd = [["(lm)_head", "(?i:MODEL).*o_proj"], ["model.layers.1."], ["lm|model.layers.1"]]
    for patterns in [*([pattern] for pattern in valid), valid[2:5], *odd]:
        theirs = sorted(name for name in linear if not should_convert_module(name, patterns))
        assert left_plain({"quant_method": "fp8", key: patterns}, linear) == theirs, patterns


@pytest.mark.parametrize(
    ("release", "also_the_longer_name"),
    [("4.57.1", True), ("5.20.2", True), (None, True), ("5.21.0", False), ("6.0.0.dev0", False)],
)
def test_the_list_is_read_as_the_release_that_wrote_it_did(
    left_plain, release, also_the_longer_name
):
    gate = "model.layers.1.mlp.gate"
    section = {"quant_method": "fp8", "modules_to_not_convert": [gate]}
    assert left_plain(section, release=release) == [gate] + [f"{gate}_proj"] * also_the_longer_name


def test_an_older_releases_pattern_may_set_a_flag(left_plain):
    section = {"quant_method": "fp8", "modules_to_not_convert": ["x", "(?i)MODEL.*q"]}
    assert left_plain(section, ["model.q_proj", "model.k_proj"], "5.17.0") == ["model.q_proj"]


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_transformers_converts_experts_together(left_plain, method):
    stack = "model.layers.1.mlp.experts"
    for pattern in ("experts", "down_proj", "model.layers.1.mlp", "model.layers.*.mlp.router"):
        section = {"quant_method": method, "modules_to_not_convert": [pattern]}
        ours = left_plain(section, [f"{stack}.down_proj"])
        assert bool(ours) != should_convert_module(stack, [pattern]), pattern


def test_torchaos_list_is_tried_on_parameters(copy_of, found):
    copy = copy_of("torchao-nvfp4")  # made with "k_proj.weight" and "v_proj" in its list
    key, value = (f"model.layers.0.self_attn.{x}_proj" for x in "kv")
    assert f"{key}.weight" in copy.tensors and f"{value}._weight_qdata" in copy.tensors
    copy.configure(modules_to_not_convert=["lm_head", "k_proj", "v_proj.weight"])
    assert found(copy.folder) == [(key, "stored-plain"), (value, "stored-quantised")]


def test_a_multimodal_config_may_use_the_loaded_names(written, found):
    tensors = {"visual.blocks.0.attn.qkv.weight": torch.ones(2, 2)}
    section = {"config_groups": GROUPS, "ignore": ["model.visual.blocks.0.attn.qkv"]}
    assert found(written(tensors, quantization_config=section, vision_config={})) == []
    assert found(written(tensors, quantization_config=section))[0][1] == "stored-plain"
