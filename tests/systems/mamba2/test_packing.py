import pytest
import torch

from helpers import compare
from helpers.systems.mamba2.layer_oracle import Mamba2Reference
from helpers.systems.mamba2.packing import PackedRow


def buffers(row):
    return row.u, row.seq_idx, row.cu_seqlens


def test_the_layout_and_addresses():
    row = PackedRow(6, 3, 2, torch.float32, "cpu")
    addresses = [buffer.data_ptr() for buffer in buffers(row)]
    row.fill([torch.full((6, 2), float("nan"))])
    row.fill([torch.ones(1, 2), 2 * torch.ones(3, 2)])
    assert row.u[0, :, 0].tolist() == [1, 2, 2, 2, 0, 0]
    assert row.seq_idx.tolist() == [[0, 1, 1, 1, -1, -1]]
    assert row.cu_seqlens.tolist() == [0, 1, 4, 4]
    assert [buffer.data_ptr() for buffer in buffers(row)] == addresses
    outputs = row.unpack(row.u)
    row.u.zero_()
    assert [y.sum() for y in outputs] == [2, 12]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([], "1 to 2 requests, not 0"),
        ([(1, 2)] * 3, "1 to 2 requests, not 3"),
        ([(3, 2), (4, 2)], "holds 6 tokens, not 7"),
        ([(1, 2), (0, 2)], "request 1 is"),
        ([(2, 1)], "request 0 is"),
    ],
)
def test_a_batch_that_does_not_fit_changes_nothing(shapes, message):
    row = PackedRow(6, 2, 2, torch.float32, "cpu")
    row.fill([torch.randn(2, 2)])
    before = [buffer.clone() for buffer in buffers(row)]
    with pytest.raises(ValueError, match=message):
        row.fill([torch.ones(shape) for shape in shapes])
    assert all(map(torch.equal, buffers(row), before)) and row.bounds == [0, 2]


@pytest.mark.parametrize("lengths", [[16], [3, 20], [1, 30, 9]])
@torch.no_grad()
def test_the_real_layer_across_chunks_with_unused_slots(mamba, lengths):
    from mamba_ssm.utils.generation import InferenceParams

    layer = mamba.Mamba2(8, d_state=16, headdim=16, chunk_size=16, layer_idx=0)
    row, cache = PackedRow(40, 3, 8, torch.float32, "cpu"), InferenceParams(40, 3)
    requests = [torch.randn(length, 8) for length in lengths]
    row.u.fill_(float("nan"))
    row.fill(requests)
    out = layer(row.u, seq_idx=row.seq_idx, cu_seqlens=row.cu_seqlens, inference_params=cache)
    right, states = Mamba2Reference.like(layer).packed(torch.cat(requests), row.cu_seqlens)
    assert compare(torch.cat(row.unpack(out)), right).rel_l2 < 1e-5
    assert compare(cache.key_value_memory_dict[0][1], states.ssm).rel_l2 < 1e-5
