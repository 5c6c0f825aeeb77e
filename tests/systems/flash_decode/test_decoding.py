import pytest
import torch
import torch.nn.functional as F

from helpers import compare
from helpers.systems.flash_decode.emulated_graph import emulated_graph
from helpers.systems.flash_decode.split_kv import cuts, num_splits, split_attention


@pytest.mark.parametrize(
    ("allocated", "splits"), [(15, 1), (2811, 11), (2846, 6), (5627, 11), (5662, 8)]
)
def test_the_plan_on_132_multiprocessors(allocated, splits):
    """The chapter's sweep checks the rule against the real kernel."""
    assert num_splits(allocated, 2, 12, 132) == splits


def test_the_allocation_sets_the_size_of_a_piece():
    assert cuts(600, 600, 3) == [0, 256, 512, 600] and cuts(600, 1500, 3) == [0, 512, 600]


@pytest.mark.parametrize("bounds", [[0, 90], [0, 1, 50, 90]])
def test_any_cut_is_attention(bounds):
    q, k, v = 30 * torch.randn(3, 8).double(), *torch.randn(2, 3, 90, 8).double()
    right = F.scaled_dot_product_attention(q[:, None], k, v)[:, 0]
    assert compare(split_attention(q, k, v, bounds), right).rel_l2 < 1e-13


def test_a_replay_sees_new_values_but_not_new_python():
    state = {"x": torch.ones(2, 2), "factor": 2}
    replay = emulated_graph(lambda: (state["x"].T * state["factor"]).add_(1).reshape(-1))
    first = replay()
    state["x"][0, 1] = 5
    state.update(x=torch.zeros(2, 2), factor=100)
    assert replay() is first and first.tolist() == [3, 3, 11, 3]


def test_reading_a_value_during_capture_is_an_error():
    with pytest.raises(RuntimeError, match="capture forbids"):
        emulated_graph(lambda: torch.ones(()).item())
