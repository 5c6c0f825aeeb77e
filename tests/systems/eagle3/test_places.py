import pytest
import torch

from helpers.systems.eagle3.places import places

REAL = torch.tensor([1030, 0, 1024, 7])  # on either side of the end of the kernel's first tile
X = torch.empty(4, 1030, 2)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.long, torch.float32, torch.float16, torch.bfloat16]
)
def test_live_tokens_are_counted_exactly_in_a_mask_of_any_dtype_and_layout(dtype):
    mask = (torch.arange(1030)[:, None] < REAL).to(dtype).T
    assert places(X, mask, None, 3)[1].tolist() == (REAL - 3).tolist()


def test_with_no_mask_or_ids_all_tokens_are_live_and_count_from_the_step():
    positions, live = places(X, None, None, 2)
    assert positions.tolist() == [list(range(2, 1032))] * 4 and live.tolist() == [1030] * 4


@pytest.mark.parametrize("rows", [(), (1,), (4,)])
@pytest.mark.parametrize(("dtype", "most"), [(torch.int32, 2**30), (torch.long, 2**40)])
def test_given_ids_are_moved_on_by_the_step(rows, dtype, most):
    ids = torch.randint(most, (*rows, 2060), dtype=dtype)[..., ::2]
    assert torch.equal(places(X, None, ids, 5)[0], (ids + 5).expand(4, 1030))
