import pytest
import torch
from transformers import LlamaConfig

from helpers import compare
from helpers.systems.eagle3 import dense_oracle as reference
from helpers.systems.eagle3.attention import Eagle3Attention


def config(heads=4, kv_heads=2, dim=16, **more):
    sizes = dict(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=dim)
    return LlamaConfig(hidden_size=12, **sizes, **more)


def both(layer, length, real, steps):
    """Outputs and gradients, from the back end and from the float64 oracle."""
    inputs = [(3 * torch.randn(len(real), length, 24)).requires_grad_() for _ in range(steps)]
    mask, cache = torch.arange(length) < torch.tensor(real)[:, None], [[], []]
    ours = [layer(x, cache, mask) for x in inputs]
    wide = {name: weight.double() for name, weight in layer.named_parameters()}
    right = reference.unroll(
        wide, [x.double() for x in inputs], torch.tensor(real), layer.frequencies
    )
    pulls, leaves = [torch.randn_like(y) for y in ours], [*inputs, *layer.parameters()]
    return (
        [*ys, *torch.autograd.grad(ys, leaves, [p.to(ys[0]) for p in pulls])]
        for ys in (ours, right)
    )


@pytest.mark.parametrize(
    ("shape", "length", "real", "steps"),
    [
        ((4, 2, 16), 131, [131, 60, 3, 0], 7),
        ((3, 1, 24), 128, [128], 3),
        ((2, 2, 8), 1, [1], 1),
    ],
)
def test_outputs_and_gradients_match_the_oracle(shape, length, real, steps):
    for ours, right in zip(
        *both(Eagle3Attention(config(*shape)), length, real, steps), strict=True
    ):
        assert torch.allclose(
            ours.double(), right.double(), atol=1e-5 * (1 + right.abs().max().item())
        )


@pytest.mark.parametrize(
    "rope", [None, {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}]
)
def test_it_takes_the_place_of_specforges_class(rope):
    from specforge.modeling.draft import llama3_eagle

    settings = config(rope_parameters=rope)
    theirs, ours = llama3_eagle.LlamaAttention(settings), Eagle3Attention(settings)
    ours.load_state_dict(theirs.state_dict())
    positions, caches = torch.randperm(9)[None], ([[], []], [[], []])
    for x in 3 * torch.randn(3, 2, 9, 24):
        dense = llama3_eagle.prepare_decoder_attention_mask(None, (2, 9), x, 0)
        with torch.compiler.set_stance("force_eager"):
            right = theirs(x, caches[0], dense, positions)
        assert compare(ours(x, caches[1], None, positions), right).rel_l2 < 1e-5


def test_casting_the_layer_does_not_round_its_frequencies():
    assert Eagle3Attention(config()).bfloat16().frequencies.dtype == torch.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.tensor([[0, 1, 1]])}, "on the right only"),
        ({"attention_mask": torch.zeros(1, 1, 3, 3)}, r"must be \[1, 3\]"),
        ({"cache_hidden": [[torch.ones(2, 128, 2, 16)]] * 2}, "another batch"),
        ({"past_key_values": object()}, "cache_hidden"),
    ],
)
def test_input_that_it_would_misread_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Eagle3Attention(config())(torch.ones(1, 3, 24), **arguments)
