"""The serving tools on a GPU: python -m pytest --noconftest tests/gpu/serving_checks.py

A plain pytest does not collect this, because its tests run Triton's interpreter. With
--noconftest, tests/systems/batch_invariance runs on the GPU too, at larger sizes.
"""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from transformers import AutoConfig, AutoModelForCausalLM

from helpers import check_precision, check_sampler, compare
from helpers.performance.timing import graphed
from helpers.systems.batch_invariance.switch import batch_invariant

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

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


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("kind", "more"), [("llama", {}), ("mistral", {"sliding_window": 100})])
def test_a_packed_trainer_has_the_logprobs_of_a_padded_sampler(kind, more, autocast):
    model = model_of(kind, torch.float32 if autocast else torch.bfloat16, head_dim=64, **more)
    ids = torch.randint(1, 1000, (9, 177)).cuda()
    ids[3, :77] = 0
    options = dict(do_sample=True, top_p=0.9, output_logits=True, return_dict_in_generate=True)
    with batch_invariant(), torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        out = model.generate(
            ids, attention_mask=ids != 0, max_new_tokens=20, eos_token_id=None, **options
        )
        sampled = torch.stack([logits.log_softmax(-1)[3] for logits in out.logits])
        texts = out.sequences[0], out.sequences[3, 77:-1]
        places = torch.cat([torch.arange(len(text)) for text in texts]).cuda()
        logits = model(torch.cat(texts)[None], position_ids=places[None], use_cache=False).logits
        trained = logits.float().log_softmax(-1)[0, -20:]
        trained.mean().backward()
    assert compare(sampled, trained).same_bits
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_a_graph_is_invariant_under_a_mask_that_changes_after_capture():
    q, k, v = torch.randn(3, 1, 2, 300, 64, device="cuda", dtype=torch.bfloat16)
    mask = torch.ones(300, 300, dtype=torch.bool, device="cuda")
    with batch_invariant():
        replay = graphed(lambda: F.scaled_dot_product_attention(q, k, v, mask).log_softmax(-1))
        mask.copy_(torch.rand(300, 300) < 0.5)
        seen = mask[200]
        alone = F.scaled_dot_product_attention(q, k[:, :, seen], v[:, :, seen]).log_softmax(-1)
    assert compare(replay()[:, :, 200], alone[:, :, 200]).same_bits


@triton.jit
def fill_with_one(x_ptr):
    tl.store(x_ptr, 1.0)


def test_another_triton_kernel_is_refused():
    x = torch.zeros(1, device="cuda")
    with pytest.raises(NotImplementedError, match="fill_with_one"), batch_invariant():
        fill_with_one[(1,)](x)
    assert x.item() == 0
    fill_with_one[(1,)](x)
    assert x.item() == 1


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
