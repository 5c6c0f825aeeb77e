"""The audit against the model that the config describes, and against NaN in any tensor."""

import json
import shutil
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers import tiny_model
from helpers.checkpoints import values as stored_values
from helpers.checkpoints.audit import audit
from helpers.checkpoints.shards import DTYPES, Entry
from helpers.cli import main

MLP = "model.layers.0.mlp"
EXPERTS = "model.layers.1.block_sparse_moe.experts"
DEEP = {"llama": {"num_hidden_layers": 4}, "deepseek_v3": {"num_nextn_predict_layers": 1}}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    @cache
    def save(kind):
        folder = tmp_path_factory.mktemp(kind)
        tiny_model(kind, **DEEP.get(kind, {})).save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def edited(originals, tmp_path):
    """Copy an architecture's checkpoint, with changes to its tensors and its config."""

    def edit(kind, change=dict, **settings):
        shutil.copytree(originals(kind), tmp_path, dirs_exist_ok=True)
        tensors = change(load_file(originals(kind) / "model.safetensors"))
        save_file({k: v.clone() for k, v in tensors.items()}, tmp_path / "model.safetensors")
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | settings))
        return tmp_path

    return edit


def without(start):
    return lambda tensors: {k: v for k, v in tensors.items() if not k.startswith(start)}


def copied(old, new):
    return lambda t: t | {k.replace(old, new): v for k, v in t.items() if k.startswith(old)}


def cut(end):
    return lambda tensors: {k: v[:-1] if k.endswith(end) else v for k, v in tensors.items()}


@pytest.mark.parametrize(
    "kind",
    ["gpt2", "gemma2", "gemma3", "mixtral", "deepseek_v3", "qwen3_next", "zamba2", "gpt_oss"],
)
def test_what_transformers_saves_passes_whole(originals, kind):
    result = audit(originals(kind))
    assert result and result.skipped == ()


@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
@pytest.mark.parametrize("layer", [0, 2, 3])
def test_a_missing_layer_is_one_finding(edited, found, layer, model_type):
    folder = edited("llama", without(f"model.layers.{layer}."), model_type=model_type)
    assert found(folder) == [(f"model.layers.{layer}", "missing-layer")]
    assert not audit(folder) and main(["audit", str(folder)]) == 1


@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
def test_an_extra_layer_is_a_finding_unless_it_drafts_tokens(edited, found, model_type):
    extra = copied("model.layers.3.", "model.layers.4.")
    assert found(edited("llama", extra, model_type=model_type)) == [
        ("model.layers.4", "extra-layer")
    ]
    result = audit(edited("llama", extra, model_type=model_type, num_nextn_predict_layers=1))
    assert result.ok and result.skipped


@pytest.mark.parametrize(
    ("kind", "change", "settings", "expected"),
    [
        ("llama", without(f"{MLP}.up_proj"), {}, [(f"{MLP}.up_proj", "missing-tensor")]),
        ("llama", without("lm_head"), {}, [("lm_head", "missing-tensor")]),
        ("llama", without("lm_head"), {"tie_word_embeddings": True}, []),
        ("llama", cut(f"{MLP}.up_proj.weight"), {}, [(f"{MLP}.up_proj", "wrong-shape")]),
        (
            "llama",
            cut("k_proj.weight"),
            {},
            [(f"model.layers.{n}.self_attn.k_proj", "wrong-shape") for n in range(4)],
        ),
        ("gpt2", lambda t: {k.removeprefix("transformer."): v for k, v in t.items()}, {}, []),
        ("mixtral", without(f"{EXPERTS}.0.w2"), {}, [(f"{EXPERTS}.0.w2", "missing-tensor")]),
        ("mixtral", cut(f"{EXPERTS}.1.w3.weight"), {}, [(f"{EXPERTS}.1.w3", "wrong-shape")]),
        (
            "mixtral",
            cut("w2.weight"),
            {},
            [(f"model.layers.{n}.block_sparse_moe.experts.0.w2", "wrong-shape") for n in (0, 1)],
        ),
        (
            "gpt_oss",
            cut("0.mlp.experts.down_proj"),
            {},
            [(f"{MLP}.experts.down_proj", "wrong-shape")],
        ),
    ],
)
def test_it_finds_what_from_pretrained_cannot_load(edited, found, kind, change, settings, expected):
    folder = edited(kind, change, **settings)
    assert found(folder) == expected
    try:
        load = transformers.AutoModelForCausalLM.from_pretrained
        loads = not load(folder, output_loading_info=True)[1]["missing_keys"]
    except RuntimeError:
        loads = False
    assert loads == (not expected)


@pytest.mark.parametrize("model_type", ["mixtral", "unheard_of"])
def test_the_last_expert_is_missed(edited, originals, found, model_type):
    count = json.loads((originals("mixtral") / "config.json").read_text())["num_local_experts"]
    last = f"{EXPERTS}.{count - 1}"
    assert sorted(found(edited("mixtral", without(last), model_type=model_type))) == [
        (f"{last}.w{n}", "missing-tensor") for n in "123"
    ]


def test_a_quantised_weight_has_the_shape_that_it_unpacks_to(real_export, copy_of, found):
    check_the_config_s_width(copy_of(real_export.name).folder, found)


def test_so_has_one_that_is_not_decoded(undecoded_export, copy_of, found):
    check_the_config_s_width(copy_of(f"undecoded/{undecoded_export.name}").folder, found)


def check_the_config_s_width(folder, found):
    config = json.loads((folder / "config.json").read_text())
    config["intermediate_size"] += 32
    (folder / "config.json").write_text(json.dumps(config))
    codes = {code for module, code in found(folder) if module.endswith("down_proj")}
    assert codes == {"wrong-shape"}


def test_experts_that_a_quantiser_split_up_are_not_called_missing(copy_of, found):
    copy = copy_of("modelopt-fp8-channel-stacked")
    stack = f"{MLP}.experts.down_proj"
    for number, weight in enumerate(copy.tensors.pop(stack)):
        copy.tensors[f"{MLP}.experts.{number}.down_proj.weight"] = weight.clone()
        copy.tensors[f"{MLP}.experts.{number}.down_proj.weight_scale"] = torch.ones(len(weight))
    copy.tensors = without((f"{stack}_weight", f"{stack}_input"))(copy.tensors)
    assert found(copy.save()) == [] and "another layout" in str(audit(copy.folder))


def test_one_shard_is_not_held_to_the_whole_model(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    result = audit(min(tmp_path.glob("*.safetensors")))
    assert result.ok and "only a part" in result.skipped[0]


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"architectures": ["Mine"], "auto_map": {"AutoModel": "own.Mine"}}, "no class Mine"),
        ({"hidden_size": "wide"}, "could not build"),
        ({"backbone": "some/name"}, "the hub"),
    ],
)
def test_a_model_that_is_not_built_is_said_to_be_unchecked(edited, settings, why):
    folder = edited("llama", **settings)
    (folder / "own.py").write_text("raise SystemExit")
    (sentence,) = audit(folder).skipped
    assert sentence.startswith("shapes") and why in sentence


@pytest.mark.parametrize("dtype", [n for n, d in DTYPES.items() if d.is_floating_point])
def test_non_finite_values_are_counted_as_torch_counts_them(written, monkeypatch, dtype):
    size = DTYPES[dtype].itemsize
    seeded = torch.Generator().manual_seed(0)
    values = torch.randint(256, (20_000 * size,), dtype=torch.uint8, generator=seeded)
    values = values.view(DTYPES[dtype])
    values[-2:] = torch.tensor([torch.inf, -torch.inf]).to(DTYPES[dtype])
    sizes, raw = [], Entry.raw
    monkeypatch.setattr(stored_values, "PIECE", 4096)
    monkeypatch.setattr(Entry, "raw", lambda e, at, n: sizes.append(n) or raw(e, at, n))
    wide = values.double()
    result = audit(written({"bad": values, "good": values[wide.isfinite()]}))
    (finding,) = result.findings
    assert finding.message.startswith(f"bad has {int(wide.isnan().sum()):,} NaNs")
    assert not wide.isinf().any() or f"{int(wide.isinf().sum())} infinite" in finding.message
    assert max(sizes) == 4096


@pytest.mark.parametrize(
    ("export", "tensor", "code"),
    [
        ("modelopt-fp8-tensor", f"{MLP}.down_proj.weight", "non-finite-weight"),
        ("modelopt-nvfp4", "model.norm.weight", "non-finite-weight"),
        ("modelopt-nvfp4-stacked", f"{MLP}.experts.down_proj_bias", "non-finite-weight"),
        ("undecoded/modelopt-int8", f"{MLP}.down_proj.pre_quant_scale", "non-finite-scale"),
        (
            "undecoded/bitsandbytes-nf4",
            f"{MLP}.down_proj.weight.nested_absmax",
            "non-finite-weight",
        ),
    ],
)
def test_one_nan_in_a_real_export_is_one_finding(copy_of, found, export, tensor, code):
    copy = copy_of(export)
    copy.tensors[tensor].view(-1)[-1] = torch.nan
    assert [code for _, code in found(copy.save())] == [code]


def test_a_mask_or_a_bound_may_be_infinite_but_not_nan(written, found):
    tensors = {"a.weight": torch.ones(2), "a.input_max": torch.tensor(torch.inf)}
    assert found(written(tensors | {"a.causal_mask": torch.tensor([0, -torch.inf])})) == []
    assert found(written(tensors | {"a.causal_mask": torch.tensor(torch.nan)})) == [
        ("a", "non-finite-weight")
    ]
