from collections import Counter
from functools import partial
from itertools import pairwise, permutations, product

import pytest

from helpers.performance import timing
from helpers.performance.profiling import Launch


def test_calls_take_turns_and_the_first_is_not_timed(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def call(name, cost):
        clock[0] += cost if name in order else 100  # the first call compiles
        order.append(name)

    times = timing.time_calls(
        {"a": lambda: call("a", 2), "b": lambda: call("b", 6)}, repeats=2, per=2
    )
    assert times == {"a": timing.Timing(1, 1, 1), "b": timing.Timing(3, 3, 3)}
    assert "".join(order) == "ababba"


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8])
def test_each_call_takes_every_place_and_follows_every_other_equally_often(monkeypatch, count):
    order = []
    monkeypatch.setattr(timing, "_seconds", lambda call: order.append(call()) or 1.0)
    timing.time_calls({n: lambda n=n: n for n in range(count)}, repeats=2 * count, warm=True)
    turns = [order[start : start + count] for start in range(0, len(order), count)]
    places = Counter(pair for turn in turns for pair in enumerate(turn))
    assert places == dict.fromkeys(product(range(count), repeat=2), 2)
    follows = Counter(pair for turn in turns for pair in pairwise(turn))
    assert follows == dict.fromkeys(permutations(range(count), 2), 2)


def test_a_short_call_is_not_charged_for_the_one_before_it(monkeypatch):
    clock, last = [0.0], [None]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def call(name, cost):
        clock[0] += cost + (30e-6 if last[0] == "heavy" else 0)
        last[0] = name

    costs = {"heavy": 0.1, "a": 4e-6, "b": 4e-6}
    times = timing.time_calls({name: partial(call, name, cost) for name, cost in costs.items()})
    assert [times["a"].high, times["b"].high] == pytest.approx([4e-6, 4e-6])


def test_short_kernel_names():
    assert Launch("void lt::reduce<32, (int)4>(float*)", 0, 1).short_name == "lt::reduce"
