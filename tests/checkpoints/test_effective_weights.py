"""`load_weight` gives the weight that the layer applies, or refuses."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from helpers import load_weight, tiny_model
from helpers.checkpoints.reader import Checkpoint
from helpers.checkpoints.weights import find_module
from helpers.runtime.errors import InputError

DOWN, UP = (f"model.layers.0.mlp.{name}_proj" for name in ("down", "up"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("export", ["modelopt-nvfp4", "modelopt-fp8-tensor"])
def test_pre_quant_scale_is_folded_in(copy_of, expected, export):
    copy, x = copy_of(export), torch.randn(4, 160)
    factors = copy.tensors[f"{DOWN}.pre_quant_scale"] = torch.linspace(0.2, 5, 160).bfloat16()
    served = (x * factors) @ expected[export].float().T  # as ModelOpt's input quantiser does it
    torch.testing.assert_close(x @ load_weight(copy.save(), DOWN).T, served)
    with pytest.raises(InputError, match="pre_quant_scale"):
        find_module(Checkpoint(copy.folder), DOWN)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("pre_quant_scale", torch.ones(3)),
        ("pre_quant_scale", torch.tensor([1, torch.nan])),
        ("smooth_factor", torch.ones(2)),
        ("_weight_act_pre_scale", torch.ones(2)),
        ("weight_mask", torch.ones(2, 2)),
        ("scale", torch.ones(1)),
        ("lora_A.weight", torch.ones(1, 2)),
        ("v_input.weight", torch.ones(2, 2)),
    ],
)
def test_any_other_tensor_that_may_act_on_the_weight_is_refused(written, name, values):
    tensors = {"m.weight": torch.ones(2, 2), "m.bias": torch.ones(2), "m.k_scale": torch.ones(1)}
    assert load_weight(written(tensors | {f"m2.{name}": values}), "m").sum() == 4
    with pytest.raises(InputError, match=name):
        load_weight(written(tensors | {f"m.{name}": values}), "m")


def test_a_stack_of_experts_with_a_pre_quant_scale_is_refused(copy_of):
    copy, stack = copy_of("modelopt-nvfp4-stacked"), "model.layers.0.mlp.experts.down_proj"
    copy.tensors[f"{stack}_pre_quant_scale"] = torch.ones(64)
    with pytest.raises(InputError, match="pre_quant_scale"):
        load_weight(copy.save(), stack)


def test_a_rotation_at_run_time_is_refused(copy_of):
    copy = copy_of("compressed-tensors-fp8")
    steps = [
        {"targets": ["re:.*down_proj$"], "location": "input"},
        {"targets": ["Linear"], "location": "weight_input"},
    ]
    copy.configure(transform_config={"config_groups": {"R4": {"apply": steps}}})
    assert load_weight(copy.folder, UP).shape == (160, 32)
    with pytest.raises(InputError, match="rotates"):
        load_weight(copy.folder, DOWN)


def adapted(folder, kind, config):
    """Save a model and a trained adapter side by side. Return the model with that adapter."""
    model = tiny_model(kind, num_hidden_layers=1)
    model.save_pretrained(folder)
    model = peft.get_peft_model(model, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = torch.randn_like(weight) / 10
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "lora_alpha": 3}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "use_rslora": True}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"0.self_attn.v_proj": 5}}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    ],
)
def test_a_lora_beside_the_weights_is_merged_as_peft_merges_it(tmp_path, kind, settings):
    merged = adapted(tmp_path, kind, peft.LoraConfig(**settings)).merge_and_unload().state_dict()
    base = load_file(tmp_path / "model.safetensors")
    names = [name for name in base if name.endswith(".weight")]
    assert any(not torch.equal(base[name], merged[name]) for name in names)
    for name in names:
        torch.testing.assert_close(load_weight(tmp_path, name), merged[name])
        assert torch.equal(load_weight(tmp_path / "model.safetensors", name), base[name])


@pytest.mark.parametrize(
    ("config", "why"),
    [
        (peft.LoraConfig(target_modules=["down_proj"], use_dora=True), "use_dora"),
        (peft.LoraConfig(target_modules=["down_proj"], init_lora_weights="pissa"), "pissa"),
        (peft.IA3Config(target_modules=["down_proj"], feedforward_modules=[]), "IA3"),
    ],
)
def test_another_kind_of_adapter_is_refused_where_it_acts(tmp_path, config, why):
    adapted(tmp_path, "llama", config)
    assert load_weight(tmp_path, UP).ndim == 2
    with pytest.raises(InputError, match=why):
        load_weight(tmp_path, DOWN)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match="its weights are not in"):
        load_weight(tmp_path, UP)
