"""The W4A16 kernel under the interpreter, and the FP8 and W4A4 emulations.

The kernel's assembly runs only on a GPU, where the NVFP4 chapter checks it in the same way.
"""

import pytest
import torch

from helpers import compare
from helpers.checkpoints import fp4
from helpers.systems.deepseek_v4 import fp8, w4a4
from helpers.systems.deepseek_v4.w4a16 import nvfp4_matmul


@pytest.mark.parametrize("tokens", [(), (4,), (3, 3), (17,), (70,)])
@pytest.mark.parametrize("shape", [(1, 16), (64, 512), (131, 784)])
def test_w4a16_against_float64(tokens, shape):
    weight, x = fp4.encode(torch.randn(shape)), torch.randn(*tokens, 2 * shape[1])[..., ::2]
    result, x, weight = nvfp4_matmul(x, weight), x.double(), weight.decode().double().T
    assert result.shape == (*tokens, shape[0])
    # A sum's rounding error goes with the size of its terms, which may cancel in the result.
    limit = 4 * torch.finfo(torch.float32).eps * (x.abs() @ weight.abs())
    assert ((result - x @ weight).abs() <= limit).all()


def test_w4a16_decodes_every_byte_under_every_scale():
    codes = torch.arange(256, dtype=torch.uint8).repeat(4)[: 127 * 8].view(127, 8)
    scales = torch.arange(127, dtype=torch.uint8).view(fp8.FP8)[:, None]
    weight = fp4.NVFP4(codes, scales, torch.tensor(1.0))
    assert compare(nvfp4_matmul(torch.eye(16).bfloat16(), weight).T, weight.decode()).equal


def test_w4a16_keeps_a_nan_to_its_token_and_takes_no_tokens():
    weight, x = fp4.encode(torch.randn(8, 48)), torch.randn(3, 48)
    x[1, 0] = torch.nan
    assert nvfp4_matmul(x, weight).isnan().any(dim=1).tolist() == [False, True, False]
    assert nvfp4_matmul(x[:0], weight).shape == (0, 8)


@pytest.mark.parametrize(
    ("x", "message"), [(torch.ones(2, 32), "16 columns"), (torch.ones(2, 16).half(), "bfloat16")]
)
def test_w4a16_refuses_what_it_would_misread(x, message):
    with pytest.raises(ValueError, match=message):
        nvfp4_matmul(x, fp4.encode(torch.randn(4, 16)))


def test_w4a4_clips_at_the_calibrated_range():
    identity, scale = fp4.encode(torch.eye(16)), fp4.calibrate(torch.tensor(3.0))
    x = torch.tensor([[3.0, -1.5, 0.5, 0.3] * 4])
    assert w4a4.w4a4_emulated(x, identity, scale)[0, :4].tolist() == [3, -1.5, 0.5, 0.25]
    assert w4a4.w4a4_emulated(4 * x, identity, scale)[0, :4].tolist() == [3, -3, 2, 1]


def test_the_native_call_has_the_shapes_that_torch_expects(monkeypatch):
    """torch's meta kernel checks the recipes, the swizzles and the scales' sizes."""
    monkeypatch.setattr(w4a4, "has_fp4_units", lambda: True)
    weight = fp4.encode(torch.randn(144, 96)).to("meta")
    out = w4a4.w4a4_matmul(torch.empty(5, 96, device="meta"), weight, torch.tensor(1.0))
    assert (out.shape, out.dtype) == ((5, 144), torch.bfloat16)


def test_block_fp8_with_a_partial_block():
    x, weight = torch.randn(5, 200), torch.randn(130, 200) * torch.linspace(1, 50, 130)[:, None]
    y = fp8.block_matmul(*fp8.quantise(x), *fp8.quantise(weight, 128))
    assert compare(y, x.double() @ weight.double().T).rel_l2 < 0.05
