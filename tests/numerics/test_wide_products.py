import pytest
import torch

from helpers import compare
from helpers.numerics.wide_products import WideProducts


@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_wide_products_are_bfloat16s_own_up_to_the_order_of_a_sum(bias):
    layer, x = torch.nn.Linear(512, 64, bias).bfloat16(), torch.randn(9, 512).bfloat16()
    with WideProducts():
        wide = layer(x)
    exact = torch.nn.functional.linear(x.double(), *(p.double() for p in layer.parameters()))
    assert wide.dtype == torch.bfloat16 and compare(wide, exact.bfloat16()).mismatches <= 5
    assert compare(wide, layer(x)).rel_l2 < 2**-8
    with WideProducts():
        assert layer.float()(x.float()).dtype == torch.float32
