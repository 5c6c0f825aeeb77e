import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from helpers import compare, load_weight
from helpers.checkpoints.reader import Checkpoint
from helpers.errors import InputError
from helpers.systems.deepseek_v4 import fp8
from helpers.systems.deepseek_v4.attention_oracle import AttentionOracle
from helpers.systems.deepseek_v4.o_projection import OutputProjection, read_config
from helpers.systems.deepseek_v4.samples import MODELOPT_EXPORT

EXPORT = Checkpoint(MODELOPT_EXPORT)


def error(projection, layer, first=1000):
    weights = (load_weight(EXPORT, f"model.layers.{layer}.attn.wo_{x}") for x in "ab")
    positions = first + torch.arange(140)
    o, right = AttentionOracle(read_config(EXPORT), layer, *weights).run(
        torch.randn(140, 64), positions
    )
    return compare(projection(o.bfloat16(), positions), right).rel_l2


@pytest.mark.parametrize("layer", range(3))
@pytest.mark.parametrize("first", [0, 1_000_000])
def test_it_matches_transformers(layer, first):
    assert error(OutputProjection.load(EXPORT, layer, "cpu"), layer, first) < 0.005


def test_the_other_kind_of_layers_table_does_not():
    compressed, sliding = (OutputProjection.load(EXPORT, layer, "cpu") for layer in (0, 2))
    assert error(replace(compressed, frequencies=sliding.frequencies), 0) > 0.1


def test_the_path_follows_the_tensors_under_either_naming(tmp_path):
    wo_a, wo_b = (load_weight(EXPORT, f"model.layers.0.attn.wo_{x}") for x in "ab")
    values, scales = fp8.quantise(wo_a, 128)
    tensors = {"a_proj.weight": values, "a_proj.weight_scale_inv": scales, "b_proj.weight": wo_b}
    tensors = {f"model.layers.0.self_attn.o_{name}": t.contiguous() for name, t in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(MODELOPT_EXPORT / "config.json", tmp_path)
    projection = OutputProjection.load(Checkpoint(tmp_path), 0, "cpu")
    assert projection.wo_a.func is fp8.grouped_matmul and error(projection, 0) < 0.05
    with pytest.raises(InputError, match="layer 1 has no wo_a"):
        OutputProjection.load(Checkpoint(tmp_path), 1, "cpu")
