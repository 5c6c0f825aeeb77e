"""The EAGLE-3 backend beside other users of cuDNN: pytest --noconftest tests/gpu/eagle3_checks.py

Each test has a length of its own, because cuDNN's plans are cached for the life of the process.
"""

from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig

from helpers import compare
from helpers.systems.eagle3 import dense_oracle
from helpers.systems.eagle3.attention import Eagle3Attention, causal

HEADS, DIM, LIMIT = 4, 128, 0.02
LENGTHS = count(256, 128)


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def worst(actual, expected):
    errors = [compare(*pair).rel_l2 for pair in zip(actual, expected, strict=True)]
    return torch.tensor(errors).max().item()  # unlike Python's max, this keeps a NaN


def backend_error(lengths, padding=0.0):
    """The worst error of two steps' outputs and gradients, with `padding` where the mask is 0."""
    sizes = dict(num_attention_heads=HEADS, num_key_value_heads=HEADS, head_dim=DIM)
    layer = Eagle3Attention(LlamaConfig(hidden_size=64, **sizes)).cuda().bfloat16()
    real, cache = torch.tensor(lengths).cuda(), [[], []]
    mask = torch.arange(max(lengths)).cuda() < real[:, None]
    inputs, grad_outputs = randn(2, *mask.shape, 128).requires_grad_(), randn(2, *mask.shape, 64)
    leaves = [inputs, *layer.parameters()]

    ours = torch.stack([layer(x, cache, mask) for x in inputs.where(mask[..., None], padding)])
    our_grads = torch.autograd.grad(ours, leaves, grad_outputs.where(mask[..., None], padding))
    weights = {name: weight.double() for name, weight in layer.named_parameters()}
    right = torch.stack(dense_oracle.unroll(weights, inputs.double(), real, layer.frequencies))
    right_grads = torch.autograd.grad(right, leaves, grad_outputs.double())
    return worst([ours, *our_grads], [right, *right_grads])


def cudnn_sdpa(q, k, v):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def our_triangle(q, k, v):
    return causal(*(x.transpose(1, 2) for x in (q, k, v)))[0].transpose(1, 2)


def gradient_error(attention, batch, length):
    """With q, k and v laid out as the backend's are, and grad_output laid out otherwise."""
    qkv = [randn(batch, length, HEADS, DIM).transpose(1, 2).requires_grad_() for _ in range(3)]
    grad_output = randn(batch, HEADS, length, DIM)
    with sdpa_kernel(SDPBackend.MATH):
        right = F.scaled_dot_product_attention(*(x.double() for x in qkv), is_causal=True)
    actual = torch.autograd.grad(attention(*qkv), qkv, grad_output)
    return worst(actual, torch.autograd.grad(right, qkv, grad_output.double()))


@pytest.mark.parametrize("other", [cudnn_sdpa, our_triangle])
@pytest.mark.parametrize("batch, packed", [(1, False), (2, False), (1, True)])
@pytest.mark.parametrize("backend_first", [False, True])
def test_it_and_another_caller_of_its_shape_are_both_right(other, batch, packed, backend_first):
    length = next(LENGTHS)
    lengths = [length] * batch + [0] * packed
    if backend_first:
        assert backend_error(lengths) < LIMIT
    assert gradient_error(other, batch, length) < LIMIT
    assert backend_error(lengths) < LIMIT


@pytest.mark.parametrize("lengths", [[200, 190], [700, 129, 5]], ids=["padded", "packed"])
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_junk_in_the_padding_changes_nothing(lengths, junk):
    assert backend_error(lengths, junk) < LIMIT
