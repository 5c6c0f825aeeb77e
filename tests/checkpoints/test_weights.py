import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import compare, load_weight
from helpers.checkpoints import fp4
from helpers.runtime.errors import InputError
from helpers.systems.deepseek_v4.w4a4 import swizzle

MODULE = "model.layers.0.mlp.down_proj"
FP8 = torch.float8_e4m3fn


def test_decoding_matches_the_tool_that_wrote_it(real_export, decoded_module, expected):
    ours, theirs = load_weight(real_export, decoded_module), expected[real_export.name]
    assert ours.dtype == torch.float32
    # compressed-tensors decodes to bfloat16, and divides by the global scale where we multiply.
    steps = 1 if real_export.name == "compressed-tensors-nvfp4" else 0
    assert compare(ours.to(theirs.dtype), theirs).max_ulp <= steps
    assert steps or theirs.dtype == torch.bfloat16 or compare(ours, theirs).equal


def test_plain_weights_of_any_shape(copy_of):
    copy = copy_of("modelopt-nvfp4")
    for name in ("lm_head", "model.norm"):
        assert torch.equal(load_weight(copy.folder, name), copy.tensors[f"{name}.weight"].float())


def test_the_encoder_agrees_with_torchaos(expected):
    ours = fp4.encode(expected["unquantised"]).decode()
    assert torch.isclose(ours, expected["torchao-nvfp4"], rtol=1e-5, atol=0).float().mean() > 0.995


def test_the_swizzle_is_torchaos(expected):
    assert torch.equal(swizzle(expected["scales"]), expected["scales-swizzled"])


def test_ties_go_to_the_even_code():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 99.0, -0.75])
    assert fp4.nearest_code(ties).tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 10]


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=32, max_size=32))
def test_each_value_takes_the_nearest_that_its_block_can_hold(values):
    values = torch.tensor([values])
    packed = fp4.encode(values)
    step = (packed.scales.float() * packed.global_scale).repeat_interleave(16, 1)
    nearest = (
        (values.abs()[..., None] - step[..., None] * torch.tensor(fp4.MAGNITUDES)).abs().amin(-1)
    )
    assert ((packed.decode() - values).abs() <= nearest + 1e-5 * step).all()


@pytest.mark.parametrize(
    "values", [torch.ones(2, 24), torch.ones(16), torch.full((1, 16), torch.nan)]
)
def test_what_nvfp4_cannot_hold_is_refused(values):
    with pytest.raises(ValueError, match="NVFP4"):
        fp4.encode(values)


def test_decoding_is_the_same_across_its_pieces():
    packed = fp4.encode(torch.randn(70, 4096))
    last = fp4.NVFP4(packed.codes[-1:], packed.scales[-1:], packed.global_scale)
    assert torch.equal(packed.decode()[-1:], last.decode())


@pytest.mark.parametrize("suffix", ["weight_scale_inv", "scale"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_exponent_scales_with_partial_blocks(written, suffix, dtype):
    scales = torch.tensor([[127, 128], [126, 130]], dtype=torch.uint8).view(dtype)
    weight = load_weight(
        written({"m.weight": torch.ones(130, 200).to(FP8), f"m.{suffix}": scales}), "m"
    )
    assert weight[[127, 127, 128, 128], [127, 128, 127, 128]].tolist() == [1, 2, 0.5, 8]


def test_stacked_experts_match_transformers(written):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, 6, 3, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (2, 6, 3), dtype=torch.uint8)
    folder = written({"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales})
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    assert compare(load_weight(folder, "experts.down_proj"), theirs).equal


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2])
def test_deepseeks_own_fp4_experts(written, dtype):
    codes = torch.full((1, 16), 0xD3, dtype=torch.uint8).view(dtype)
    scale = torch.tensor([[4.0]]).to(torch.float8_e8m0fnu)
    assert load_weight(written({"m.weight": codes, "m.scale": scale}), "m")[0, :2].tolist() == [
        6,
        -12,
    ]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"mm.weight": torch.ones(2)}, "no module 'm'; did you mean 'mm'"),
        ({"m.qweight": torch.ones(2, 2).int(), "m.scales": torch.ones(2)}, "unknown format"),
        ({"m.weight": torch.ones(2, 2).to(FP8)}, "has no scale"),
        ({"m.weight": torch.ones(2, 2).to(FP8), "m.weight_scale": torch.ones(3)}, r"is \[3\], not"),
        ({"m.weight": torch.ones(2, 2).to(FP8), "m.weight_scale": torch.zeros(1)}, "1 zero value"),
        ({"m.weight": torch.ones(2, 2), "m.weight_scale": torch.ones(1)}, "weight_scale exists"),
    ],
)
def test_it_never_guesses(written, tensors, message):
    with pytest.raises(InputError, match=message):
        load_weight(written(tensors), "m")


def test_block_scales_that_lost_an_axis_of_one(written):
    tensors = {"m.weight": torch.ones(4, 256).to(FP8), "m.weight_scale_inv": torch.tensor([2.0, 3])}
    assert load_weight(written(tensors), "m")[0, 127:129].tolist() == [2, 3]
