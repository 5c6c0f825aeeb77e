"""Mixtures of experts: their rounding is no leak, and a near-tie is no bug."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from helpers import check_decode, diagnose, first_divergence

DTYPES = [torch.float32, torch.bfloat16]
EXPERTS, WIDTH = 4, 32


def matmul(x, weight):
    """A kernel that picks another split-K for each number of rows."""
    terms = x.float()[:, :, None] * weight.float()
    return sum(part.sum(1).to(x.dtype) for part in terms.chunk(1 + len(x) % 3, dim=1))


def serving(dtype, route, leak=0.0, capacity=None):
    table, router = torch.randn(50, WIDTH).to(dtype), torch.randn(WIDTH, EXPERTS)
    weights = torch.randn(EXPERTS, WIDTH, WIDTH) / 6

    def run(batch):
        ids, lengths = torch.cat(batch), [len(request) for request in batch]
        x = table[ids]
        scores = (x.float()[:, :, None] * router).sum(1)
        chosen = scores.topk(1).indices[:, 0] if route == "top-k" else ids % EXPERTS
        y = torch.zeros_like(x)
        for expert in range(EXPERTS):
            rows = (chosen == expert).nonzero()[:capacity, 0]
            y[rows] = matmul(x[rows], weights[expert])
        outputs = y.split(lengths)
        return [y + leak * table[batch[i - 1][-1]] * (i > 0) for i, y in enumerate(outputs)]

    return run, [torch.randint(50, (n,)) for n in (9, 4, 6)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rounding_that_comes_through_the_routing_is_no_leak(dtype):
    report = diagnose(*serving(dtype, "top-k"))
    report.assert_ok(require=["leak", "future-leak", "layout"])
    assert report.findings == {"rounding"}


@pytest.mark.parametrize("route", ["top-k", "by id"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 0.002), (torch.float32, 1e-6)])
def test_a_leak_smaller_than_that_rounding_is_still_a_leak(dtype, size, route):
    assert diagnose(*serving(dtype, route, leak=size)).findings == {"leak"}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_expert_that_drops_tokens_leaks(dtype):
    assert "leak" in diagnose(*serving(dtype, "top-k", capacity=3)).findings


def test_what_cannot_be_told_apart_is_said_and_hides_nothing():
    run, requests = serving(torch.float32, "by id")
    report = diagnose(run, requests)
    assert report.ok and "not ruled out" in report.reasons["leak"]
    wrong = diagnose(run, requests, oracle=lambda ids: 1.01 * run([ids])[0])
    assert wrong.findings == {"rounding", "inaccurate"}
    unseen = diagnose(lambda batch: [np.asarray(y) for y in run(batch)], requests)
    assert unseen.ok and "leak" in unseen.skipped


class Router(nn.Module):
    """Its first two experts are within `margin` of each other for every token."""

    def __init__(self, choose):
        super().__init__()
        self.choose, self.tilt = choose, 0.0
        self.score = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.score.weight.data[1] = self.score.weight.data[0]

    def forward(self, x):
        scores = self.score(x)
        scores = scores + self.tilt * (torch.arange(EXPERTS) == 1)
        return self.choose(scores)


class Mixture(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.embed, self.router = nn.Embedding(50, WIDTH), Router(choose)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, ids):
        x = self.embed(ids)
        chosen, y = self.router(x).reshape(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (rows := chosen == number).any():
                y[rows] = expert(x[rows])
        return y


CHOOSERS = {
    "topk": lambda scores: scores.topk(1).indices,
    "argmax": lambda scores: scores.argmax(-1),
    "max": lambda scores: scores.max(dim=-1, keepdim=True).indices,
    "argsort": lambda scores: scores.argsort(-1, descending=True)[:, :1],
}


def tilted(choose, by):
    right = Mixture(choose).half()
    right.router.tilt = -1e-4
    other = copy.deepcopy(right)
    other.router.tilt = by
    return right, other


@pytest.mark.filterwarnings("ignore::helpers.PartlyCompared")
@pytest.mark.parametrize("choose", CHOOSERS.values(), ids=CHOOSERS)
@pytest.mark.parametrize(("tilt", "near"), [(1e-4, True), (0.05, False)])
def test_every_tool_judges_a_choice_by_its_margin(choose, tilt, near):
    (right, other), ids = tilted(choose, tilt), torch.arange(40)
    assert (right(ids) != other(ids)).any(1).float().mean() > 0.2
    found = first_divergence(right, other, ids)
    assert found is None if near else (found.maker == "router" and "near-tie" in str(found))


@pytest.mark.parametrize(("tilt", "near"), [(1e-4, True), (0.05, False)])
def test_one_near_tie_is_no_bug_of_a_served_or_decoded_model(tilt, near):
    right, other = tilted(CHOOSERS["topk"], tilt)
    ids = torch.arange(50)
    flips = (right(ids) != other(ids)).any(1)
    ids = torch.cat([ids[flips][:1], ids[~flips]])

    def decoder(model):
        return lambda tokens, prompt: [model(ids[:4]), model(ids[4:8])]

    assert check_decode(decoder(right), decoder(other), [(4, 1, 3)], vocab_size=50).ok == near
    assert diagnose(lambda batch: list(map(other, batch)), [ids[:9]], oracle=right).ok == near


@pytest.mark.parametrize(("tilt", "near"), [(1e-4, True), (0.3, False)])
def test_a_choice_that_no_operator_shows_is_judged_by_a_push(tilt, near):
    def in_a_kernel(scores):
        return torch.from_numpy(scores.detach().numpy().argmax(-1))

    right, other = (nn.Sequential(m.embed, m.router) for m in tilted(in_a_kernel, tilt))
    ids = torch.arange(40)
    assert (right(ids) != other(ids)).any()
    assert (first_divergence(right, other, ids) is None) == near
