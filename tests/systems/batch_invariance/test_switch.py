"""The context manager on transformers' own models, under Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from helpers import compare
from helpers.systems.batch_invariance import steps
from helpers.systems.batch_invariance.one_attention import attention
from helpers.systems.batch_invariance.switch import batch_invariant

SIZES = steps.LLAMA_TOY | {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}


def model_of(kind="llama", **options):
    config = AutoConfig.for_model(kind, **SIZES, head_dim=32, initializer_range=0.2)
    return AutoModelForCausalLM.from_config(config, **options).eval()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral"])
def test_logits_and_gradients_are_pytorchs_to_rounding(kind):
    model, ids = model_of(kind), torch.randint(64, (2, 5))

    def both():
        output = model(ids, labels=ids)
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

    with batch_invariant():
        ours = both()
    assert 0 < compare(ours, both()).rel_l2 < 1e-4


@torch.no_grad()
def test_a_request_has_the_same_bits_padded_in_a_batch_and_decoded():
    model, ids = model_of(), torch.randint(64, (2, 75))
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    with batch_invariant():
        alone = model(ids[1:, 5:]).logits[0]
        padded = model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[1, 5:]
        cache = model(ids[1:, 5:66], use_cache=True).past_key_values
        pieces = [
            model(part, past_key_values=cache).logits[0]
            for part in ids[1:, 66:].split([1, 7, 1], 1)
        ]
    assert compare(padded, alone).same_bits and compare(torch.cat(pieces), alone[61:]).same_bits


def test_blocks_that_did_not_start_at_the_first_key_would_show():
    """The control of the test above: another cut of the same keys gives other bits."""
    q, k, v = torch.randn(3, 1, 1, 100, 16)
    mask = (torch.arange(100) >= 7).expand(1, 1, 100, 100).clone()
    alone = attention(q[:, :, 1:], k[:, :, 7:], v[:, :, 7:])
    assert compare(attention(q, k, v, mask)[:, :, 1:], alone).same_bits
    mask[:, :, 0, 0] = True  # another query of the tile moves the blocks
    assert 0 < compare(attention(q, k, v, mask)[:, :, 1:], alone).rel_l2 < 1e-5


def test_it_follows_autocast_and_ends_with_its_context():
    x, weight = torch.randn(3, 200), torch.randn(5, 200)
    before = F.linear(x, weight)
    with batch_invariant(), torch.autocast("cpu", torch.bfloat16):
        narrow = F.linear(x, weight)
        assert x.mean().shape == () and x.mean(0).shape == (200,)
        assert (
            compare(
                F.rms_norm(x, [200], eps=0.1), x / (x.square().sum(1, True) / 200 + 0.1).sqrt()
            ).rel_l2
            < 1e-6
        )
    assert narrow.dtype == torch.bfloat16 and compare(narrow, before).rel_l2 < 0.02
    assert compare(F.linear(x, weight), before).same_bits


def test_a_model_that_it_cannot_make_invariant_is_refused():
    model = model_of(attn_implementation="eager")
    with pytest.raises(NotImplementedError, match="sdpa"), batch_invariant():
        model(torch.randint(64, (1, 3)))
    with pytest.raises(ValueError, match="no part is called"):
        batch_invariant(["softmax"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "dropout"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, torch.zeros(4, 4)), "boolean"),
        (lambda x: F.scaled_dot_product_attention(x, x[:, :1], x[:, :1]), "that fit"),
        (lambda x: F.linear(x, torch.ones(3, 9)), "cannot multiply"),
        (lambda x: F.linear(x, torch.ones(3, 8).half()), "float16"),
        (lambda x: F.linear(x.double(), torch.ones(3, 8).double()), "float64"),
    ],
)
def test_what_a_kernel_would_misread_is_refused(call, message):
    with pytest.raises(ValueError, match=message), batch_invariant():
        call(torch.ones(1, 2, 4, 8))


@torch.no_grad()
def test_the_timed_decoding_step_is_a_real_step_that_can_be_repeated():
    model, ids = steps.seeded_llama(SIZES, "cpu", torch.float32), torch.randint(64, (2, 6))
    layers = model(ids, use_cache=True).past_key_values.layers
    for layer in layers:
        layer.keys[:, :, -1] = layer.values[:, :, -1] = torch.nan
    cache = steps.Cache(layers=[steps._FullLayer(layer.keys, layer.values) for layer in layers])
    for _ in range(2):
        last = model(ids[:, -1:], past_key_values=cache).logits
        assert compare(last, model(ids).logits[:, -1:]).rel_l2 < 1e-5
    assert steps.decode_step(model, 3, 9)().shape == (3, 1, 64)
