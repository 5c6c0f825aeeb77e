from helpers.numerics import timing
from helpers.numerics.profiling import Launch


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


def test_short_kernel_names():
    assert Launch("void lt::reduce<32, (int)4>(float*)", 0, 1).short_name == "lt::reduce"
