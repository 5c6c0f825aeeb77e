import random
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from helpers.numerics import snapshot
from helpers.numerics.program import GRADIENT, Program
from helpers.numerics.report import Skip
from helpers.numerics.snapshot import Snapshot


class Restless(nn.Module):
    """Changes every kind of state that a model can keep, and returns a number from each."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(2)
        self.calls, self.cache, self.window = 0, [], deque(maxlen=3)
        self.config = SimpleNamespace(seen={"lengths": set()}, total=torch.zeros(()))
        self.array, self.generator = np.zeros(1), torch.Generator().manual_seed(0)
        self.draws = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)

    def forward(self, x):
        self.calls += 1
        self.cache.append(x)
        self.window.append(self.calls)
        self.config.seen["lengths"].add(self.calls)
        self.config.total += 1
        self.array += 1
        self.register_buffer(f"new_{self.calls}", x)
        with torch.no_grad():
            self.layer.weight.mul_(2)
        self.norm(self.layer(x))
        counts = [self.calls, len(self.cache), sum(self.window), len(self.config.seen["lengths"])]
        draws = [one.random() for one in (random, np.random, *self.draws)]
        noise = torch.rand(1), torch.rand(1, generator=self.generator)
        return counts, draws, noise, self.array, self.config.total, self.state_dict()


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def test_every_run_starts_from_the_same_state_and_leaves_none():
    model = Restless()
    program = Program(model, (torch.randn(3, 2),)).repeatable()
    first = program.run()
    assert_same(program.run(), first)
    assert_same(Program(model, program.args).run(), first)  # the user's own call
    assert_same(program.run(), first)
    assert model.calls == len(model.cache) == 1
    assert_same(model.layer.weight.detach(), first["[5]['layer.weight']"])


def test_an_argument_that_cannot_be_copied_is_restored():
    def step(cache, x):
        cache.keys.append(x.add_(1))
        return torch.cat(cache.keys)

    for extra in (None, threading.Lock()):
        cache, x = SimpleNamespace(keys=[], extra=extra), torch.zeros(1)
        program = Program(step, (cache, x)).repeatable()
        assert [program.run()[""].tolist() for _ in range(2)] == [[1], [1]]
        assert not cache.keys and x == 0


def test_large_weights_are_copied_on_a_write_or_else_named(monkeypatch):
    monkeypatch.setattr(snapshot, "SMALL_WEIGHTS", 0)
    model = nn.Linear(2, 2)
    before = [weight.clone() for weight in model.parameters()]
    saved = Snapshot(model)
    with saved.copying_on_write(), torch.no_grad():
        torch._foreach_add_([model.weight[:1]], 1)
        torch.ones(2, out=model.bias)
    after, now = [weight.clone() for weight in model.parameters()], saved.retake()
    saved.restore()
    assert_same(list(model.parameters()), before)
    now.restore()
    assert_same(list(model.parameters()), after)

    saved, model.note = Snapshot(model), "set after the snapshot"
    with torch.no_grad():
        model.bias.zero_()
    with pytest.raises(Skip, match="bias"):
        saved.restore()
    assert model.note


def test_gradients_are_autograds_and_grad_is_left_alone():
    model, x = nn.Linear(3, 2), torch.randn(4, 3, requires_grad=True)
    found = Program(model, (x,), loss=lambda y: y.square().sum()).run()
    assert model.weight.grad is None and x.grad is None
    model(x).square().sum().backward()
    expected = {"weight": model.weight.grad, "bias": model.bias.grad, "input[0]": x.grad}
    assert_same(found, {"": model(x).detach()} | {GRADIENT + k: v for k, v in expected.items()})
    assert Program(torch.softmax, (x, -1)).run(gradients=True)[GRADIENT + "input[0]"].norm() > 0.01
