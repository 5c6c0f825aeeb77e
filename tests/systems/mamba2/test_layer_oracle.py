import pytest
import torch
from transformers import Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from helpers import compare, diagnose
from helpers.systems.mamba2.layer_oracle import Mamba2Reference, scan

SMALL = dict(d_model=16, d_state=16, headdim=8)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
@torch.no_grad()
def test_against_the_real_kernels_with_groups_packing_and_caches(mamba, dtype, tolerance):
    from mamba_ssm.utils.generation import InferenceParams

    layer = mamba.Mamba2(**SMALL, ngroups=2, chunk_size=16, layer_idx=0, bias=True, dtype=dtype)
    layer.D.normal_()
    layer.norm.weight.normal_()
    u, bounds = torch.randn(1, 25, 16).to(dtype), torch.tensor([0, 2, 21, 25], dtype=torch.int32)
    seq_idx = torch.arange(3).repeat_interleave(bounds.diff())[None].int()
    cache = InferenceParams(32, 3)
    y = layer(u, seq_idx=seq_idx, cu_seqlens=bounds, inference_params=cache)

    right, right_cache = Mamba2Reference.like(layer).packed(u[0], bounds)
    assert right.dtype == torch.float64
    for pair in zip([y[0], *cache.key_value_memory_dict[0]], [right, *right_cache], strict=True):
        assert compare(*pair).rel_l2 < tolerance


@torch.no_grad()
def test_against_transformers_with_one_group():
    config = Mamba2Config(
        hidden_size=16, state_size=16, head_dim=8, num_heads=4, n_groups=1, chunk_size=4
    )
    reference, theirs = Mamba2Reference(**SMALL), Mamba2Mixer(config, 0)
    theirs.load_state_dict(reference.state_dict())
    u = torch.randn(2, 11, 16)
    assert compare(theirs(u), reference.double()(u)).rel_l2 < 1e-5


def test_the_scan_equals_its_closed_form():
    x, dt, B, C = (torch.rand(6, *shape).double() for shape in [(1, 3), (1,), (1, 4), (1, 4)])
    total = (-2 * dt[:, 0]).cumsum(0)
    weights = ((C[:, 0] @ B[:, 0].T) * (total[:, None] - total).exp() * dt[:, 0]).tril()
    y, _ = scan(x, dt, torch.tensor([-2.0]), B, C)
    assert compare(y[:, 0], weights @ x[:, 0]).rel_l2 < 1e-14


def test_packed_requests_continue_from_their_caches():
    mixer = Mamba2Reference(**SMALL, ngroups=2).double()
    a, b = torch.randn(7, 16), torch.randn(3, 16)
    _, cache = mixer.packed(torch.cat([a[:2], b[:0]]), [0, 2, 2])
    rest, _ = mixer.packed(torch.cat([a[2:], b]), [0, 5, 8], cache)
    assert compare(rest, torch.cat([mixer(a)[2:], mixer(b)])).rel_l2 < 1e-13


def test_nothing_passes_between_packed_requests():
    mixer = Mamba2Reference(**SMALL).double()

    def run(batch):
        lengths = [len(x) for x in batch]
        return mixer.packed(torch.cat(batch), torch.tensor([0, *lengths]).cumsum(0))[0].split(
            lengths
        )

    assert diagnose(run, [torch.randn(4, 16), torch.randn(3, 16)]).findings == set()


@pytest.mark.parametrize("bounds", [[0, 3], [1, 5], [0, 4, 2, 5], [0]])
def test_bounds_must_cover_the_row(bounds):
    with pytest.raises(ValueError, match="cu_seqlens must rise from 0 to 5"):
        Mamba2Reference(**SMALL).packed(torch.randn(5, 16), bounds)


def test_an_option_that_it_lacks_is_refused(mamba):
    with pytest.raises(ValueError, match="norm_before_gate=True"):
        Mamba2Reference.like(mamba.Mamba2(**SMALL, norm_before_gate=True))
