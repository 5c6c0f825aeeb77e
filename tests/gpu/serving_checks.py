"""The serving tools on a GPU: python -m pytest --noconftest tests/gpu/serving_checks.py

A plain pytest does not collect this, because its tests run Triton's interpreter.
"""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from helpers import check_precision, check_sampler, compare
from helpers.systems.batch_invariance.switch import batch_invariant

SIZES = dict(vocab_size=1000, hidden_size=432, intermediate_size=1200, num_hidden_layers=2)
HEADS = dict(num_attention_heads=6, num_key_value_heads=2)


def model_of(kind, dtype, **more):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **HEADS, **more)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).cuda().eval()


@pytest.mark.parametrize(
    ("kind", "dtype", "head_dim"),
    [("qwen3", torch.float16, 128), ("qwen2", torch.bfloat16, 80), ("mistral", torch.float32, 64)],
)
def test_other_models_and_dtypes_are_invariant_with_a_gradient(kind, dtype, head_dim):
    model, ids = model_of(kind, dtype, head_dim=head_dim), torch.randint(1000, (40, 150)).cuda()
    mask = torch.ones_like(ids)
    mask[7, :11] = 0
    places = (mask.cumsum(1) - 1).clamp(min=0)
    with batch_invariant():
        alone = model(ids[7:8, 11:]).logits[0]
        with torch.no_grad():
            first = model(ids[:, :-1], mask[:, :-1], places[:, :-1], use_cache=True)
            step = model(ids[:, -1:], mask, places[:, -1:], first.past_key_values)
    assert compare(torch.cat([first.logits[7, 11:], step.logits[7]]), alone).same_bits
    theirs, weight = model(ids[7:8, 11:]).logits[0], model.model.embed_tokens.weight
    ours, theirs = ([y, *torch.autograd.grad(y[:, 0].sum(), weight)] for y in (alone, theirs))
    assert compare(ours, theirs).rel_l2 < max(1e-4, 4 * torch.finfo(dtype).eps)


def test_a_sampler_on_the_gpu():
    torch.manual_seed(0)
    logits = 3 * torch.randn(128_000, device="cuda")
    p, warmer = logits.softmax(0), (logits / 1.05).softmax(0)
    check_sampler(lambda n: p.multinomial(n, replacement=True), p).assert_ok()
    assert not check_sampler(lambda n: warmer.multinomial(n, replacement=True), p).ok


def test_the_precision_of_a_model_on_the_gpu(tmp_path):
    model = model_of("llama", torch.float32, head_dim=64)
    model.save_pretrained(tmp_path)
    assert check_precision(model, tmp_path).ok
    model.model.layers[1].mlp.up_proj.bfloat16()
    assert check_precision(model, tmp_path).findings == {"narrowed"}
