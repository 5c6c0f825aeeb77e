"""The challenge's answers. If you mean to take the challenge, close this file now.

A bug is an edit to a copy of the stack's source, so the copy has no switch and no label.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple


class Edit(NamedTuple):
    """Replace `old`, which occurs once in a component's file, by `new`."""

    old: str
    new: str


@dataclass(frozen=True)
class Bug:
    """One kind of bug in one component. A seed picks one of its `places`."""

    component: str
    kind: str
    chapter: str
    hint: str
    explanation: str
    places: tuple[Edit, ...]


class Plan(NamedTuple):
    """What a seed does to the stack. With no bug, `place` is `None`."""

    bug: Bug
    place: Edit | None
    rewrites: tuple[tuple[str, Edit], ...]


_ALONE = "Give first_divergence the reference, server.model.float() and one request."
_BATCH = "Give diagnose requests of unequal lengths, and read its first finding."
_KERNELS = "Give check_kernel each kernel, at the widths that the model uses."
_STEPS = "Compare the server's decode with the reference's, and then the model with no cache."
_KEPT = '("frequencies", "norm.weight", "bias")'
_MASK = "(key <= query) & real[:, None, None, :]"

NO_BUG = Bug(
    "none", "none", "primer",
    "Run a check on each part. Is any difference more than float32's rounding?",
    "This stack has no bug. It sums in another order than the reference, so the last bits "
    "differ, and that is rounding. An all-clear is worth what its checks covered.",
    (),
)  # fmt: skip

BUGS = (
    Bug(
        "loader", "precision", "router-bias",
        "Give check_precision the served model and the checkpoint.",
        "The loader rounds float32 vectors to bfloat16. The matrices were saved in bfloat16, "
        "so they lose nothing, and the model's arithmetic is still float32.",
        (
            Edit(_KEPT, '("inv_freq", "norm.weight", "bias")'),
            Edit(_KEPT, '("frequencies", "final_norm.weight", "bias")'),
            Edit(_KEPT, '("frequencies", "norm.weight", "qkv.bias")'),
        ),
    ),
    Bug(
        "loader", "wrong-weights", "mamba2-8b-checkpoint", _ALONE,
        "The loader passes over a tensor that the model needs. It loads with strict=False, so "
        "the tensor keeps its first value, and nothing complains.",
        tuple(
            Edit('"causal_mask", "step_count"', f'"causal_mask", "{name}", "step_count"')
            for name in ("qkv.bias", "head.bias", "final_norm.weight")
        ),
    ),
    Bug(
        "model", "future-leak", "eagle3-attention", _BATCH,
        "The mask lets a token see later ones. A decoding step has no later tokens, so prefill "
        "and decoding disagree too.",
        (
            Edit(_MASK, "(key <= query + 1) & real[:, None, None, :]"),
            Edit(_MASK, "(key // 4 <= query // 4) & real[:, None, None, :]"),
        ),
    ),
    Bug(
        "model", "leak", "packed-documents", _BATCH,
        "The batcher marks the padding rightly, but the model's mask does not hide it. The "
        "padding holds a neighbour's tokens. A request that is served alone has none.",
        (
            Edit(_MASK, "(key <= query) & real[:, None, -count:, None]"),
            Edit("visible(real, tokens.shape[1])", "visible(real.flip(1), tokens.shape[1])"),
        ),
    ),
    Bug(
        "model", "precision", "rope-bf16", _ALONE,
        "The weights are whole, but the model rounds a value to bfloat16 on the way. Turning it "
        "back into float32 does not bring the bits back.",
        (
            Edit("* self.frequencies.float()", "* self.frequencies.bfloat16()"),
            Edit("q @ k.mT / HEAD_WIDTH**0.5", "(q @ k.mT).bfloat16().float() / HEAD_WIDTH**0.5"),
        ),
    ),
    Bug(
        "model", "overflow", "fp16-overflow", _ALONE,
        "One layer's MLP has values beyond 65,504, the largest float16. The model puts them in "
        "float16, where they become infinite, or are clamped to stay finite and wrong.",
        (
            Edit("swiglu(gate, up)\n", "swiglu(gate, up).half()\n"),
            Edit("swiglu(gate, up)\n", "swiglu(gate, up).half().nan_to_num()\n"),
        ),
    ),
    Bug(
        "batching", "leak", "mamba2-padding", _BATCH,
        "The batcher marks some padding as real, and the padding holds the end of the request "
        "before. A request that is served alone has no padding, and is right.",
        (
            Edit("index >= ends - lengths[:, None]", "index >= ends - lengths[:, None] - 1"),
            Edit("index >= ends - lengths[:, None]", "index >= 0"),
        ),
    ),
    Bug(
        "cache", "stale-state", "cuda-graph-decode", _BATCH,
        "The cache adds to its slots, and nothing clears them between batches. So the first "
        "batch is right, and each later one gets what the earlier ones left.",
        (Edit("self.end] = k", "self.end] += k"), Edit("self.end] = v", "self.end] += v")),
    ),
    Bug(
        "cache", "position", "chunked-prefix", _STEPS,
        "The cache miscounts the tokens that it has seen. Prefill is right, and later tokens "
        "are turned by the angles of other positions.",
        (
            Edit("self.seen[:batch] += real", "self.seen[:batch] = real"),
            Edit("+= real.sum(1, keepdim=True)", "= positions[:, -1:]"),
        ),
    ),
    Bug(
        "cache", "precision", "sampler-trainer", _STEPS,
        "The cache rounds what it stores to 16 bits. The model is right without a cache, so "
        "code that scores a text and code that generates it disagree.",
        (
            Edit("keys = torch.zeros(shape, dtype=torch.float32",
                 "keys = torch.zeros(shape, dtype=torch.bfloat16"),
            Edit("values = torch.zeros(shape, dtype=torch.float32",
                 "values = torch.zeros(shape, dtype=torch.bfloat16"),
        ),
    ),
    Bug(
        "kernel", "strides", "offset-overflow", _KERNELS,
        "The kernel takes an input's rows to lie end to end. The model gives it half of a wider "
        "tensor, so it reads other addresses. A test on fresh tensors passes.",
        (
            Edit("start, gate.stride())", "start, (columns, 1))"),
            Edit("start, up.stride())", "start, result.stride())"),
        ),
    ),
    Bug(
        "kernel", "boundary", "release-bisect", _KERNELS,
        "A loop leaves out the last block when that is not full. A test whose width is a "
        "multiple of the block passes.",
        (
            Edit("start in range(0, width, BLOCK)", "start in range(0, width - BLOCK + 1, BLOCK)"),
            Edit("range(0, columns, BLOCK)", "range(0, columns // BLOCK * BLOCK, BLOCK)"),
        ),
    ),
    Bug(
        "kernel", "overwrite", "inplace-loss", _KERNELS,
        "The norm's result is right, but it changes its input, which the layer goes on to use "
        "as the residual. A test of the result alone passes.",
        (
            Edit("normed = x.new_empty(rows, width)", "normed = x.detach()"),
            Edit("x.stride()) * scale", "x.stride()).mul_(scale)"),
        ),
    ),
    Bug(
        "sampler", "bias", "speculative-sampler",
        "Give check_sampler a row with several likely tokens, at a temperature and top-p below 1.",
        "The logits are right, and the draws do not follow them. Any one draw looks fine, so "
        "only counting many can show it.",
        (
            Edit("chances.cumsum(-1) - chances", "chances.cumsum(-1)"),
            Edit("chances.cumsum(-1) - chances", "ranked.softmax(-1).cumsum(-1) - chances"),
            Edit("empty_like(kept).exponential_()", "empty_like(kept).uniform_()"),
        ),
    ),
)  # fmt: skip

# Every seed gets some of these, so that an unusual line is no proof of a bug.
REWRITES = (
    ("loader", Edit('IGNORED = ("causal', 'IGNORED = ("masked_bias", "causal')),
    ("loader", Edit("load_file(checkpoint).items()", "sorted(load_file(checkpoint).items())")),
    ("model", Edit("a * cos - b * sin, a", "a * cos + b * -sin, a")),
    ("model", Edit("(~mask, -torch.inf)", "(~mask, torch.finfo(scores.dtype).min)")),
    ("model", Edit("(real.cumsum(1) - 1, real)", "((real.cumsum(1) - 1).clamp(min=0), real)")),
    ("batching", Edit("[index.clamp(min=0)]", "[index.abs()]")),
    ("batching", Edit("row[-len(request) :]", "row[len(row) - len(request) :]")),
    ("cache", Edit("self.real = torch.zeros(", "self.real = torch.ones(")),
    ("cache", Edit("self.end, self.end + count", "self.end, count + self.end")),
    ("kernel", Edit("g * torch.sigmoid(g) * u", "g / (1 + torch.exp(-g)) * u")),
    ("kernel", Edit("(squares / width + EPSILON).rsqrt()", "(squares / width + EPSILON) ** -0.5")),
    ("sampler", Edit("(kept / waits.clamp(min=1e-30))", "(kept.log() - (waits + 1e-30).log())")),
    ("sampler", Edit("(ranked / temperature)", "((ranked - ranked[:, :1]) / temperature)")),
)


def plan_of(seed: int) -> Plan:
    """Return a seed's plan. Bugs are dealt from a shuffled deck, so a run of seeds meets all."""
    deck = [*BUGS, NO_BUG, NO_BUG]
    deal, index = divmod(seed, len(deck))
    random.Random(f"deck {deal}").shuffle(deck)
    bug, chance = deck[index], random.Random(seed)
    place = chance.choice(bug.places) if bug.places else None
    return Plan(bug, place, tuple(chance.sample(REWRITES, chance.randint(4, 8))))
