"""Released kernels, each with a reference in plain PyTorch and its cases. No tool is used here."""

from importlib import import_module
from typing import NamedTuple

import torch
import torch.nn.functional as F

from helpers.systems.mamba2.library import import_mamba

EPS = 1e-5
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
SHAPES = [(6, 200), (64, 1024)] if DEVICE == "cuda" else [(3, 24)]


class Entry(NamedTuple):
    kernel: object
    reference: object
    cases: list


def values(*shape, dtype=DTYPE, scale=1.0, trained=True):
    return (scale * torch.randn(shape, device=DEVICE)).to(dtype).requires_grad_(trained)


def labels(rows, width):
    return torch.randint(width, (rows,), device=DEVICE)


def rope_tables(tokens, pairs):
    angles = torch.arange(tokens, device=DEVICE)[:, None] * torch.rand(pairs, device=DEVICE)
    return angles.cos().to(DTYPE), angles.sin().to(DTYPE)


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, EPS)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def rotated(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def liger(name):
    return getattr(import_module("liger_kernel.transformers.functional"), f"liger_{name}")


def mamba(module, name):
    def call(*args, **kwargs):
        import_mamba(DEVICE)  # here, so that a worker process does it too
        return getattr(import_module(f"mamba_ssm.ops.triton.{module}"), name)(*args, **kwargs)

    return call


def flash(module, name):
    return getattr(import_module(f"flash_attn.{module}"), name)


def liger_rms_norm():
    cases = [(values(n, d), values(d)) for n, d in SHAPES]
    return Entry(lambda x, w: liger("rms_norm")(x, w, EPS), rms_norm, cases)


def liger_layer_norm():
    cases = [(values(n, d), values(d), values(d)) for n, d in SHAPES]
    return Entry(lambda x, w, b: liger("layer_norm")(x, w, b, EPS), layer_norm, cases)


def liger_group_norm():
    return Entry(
        lambda x, w, b: liger("group_norm")(x, w, b, 6, 3, EPS),
        lambda x, weight, bias: F.group_norm(x, 3, weight, bias, EPS),
        [(values(n, 6, 200), values(6), values(6)) for n in (6, 512)],
    )


def liger_swiglu():
    cases = [(values(n, d), values(n, d)) for n, d in SHAPES]
    return Entry(liger("swiglu"), lambda gate, up: F.silu(gate) * up, cases)


def liger_geglu():
    cases = [(values(n, d), values(n, d)) for n, d in SHAPES]
    return Entry(liger("geglu"), lambda gate, up: F.gelu(gate, approximate="tanh") * up, cases)


def liger_softmax():
    return Entry(liger("softmax"), lambda x: x.softmax(-1), [(values(n, d),) for n, d in SHAPES])


def liger_rope():
    def reference(q, k, cos, sin):
        return tuple(rotated(x, cos[:, None, :, :32], sin[:, None, :, :32]) for x in (q, k))

    def case(tokens):
        q, k = (values(2, tokens, heads, 64).detach().transpose(1, 2) for heads in (4, 2))
        tables = (table.repeat(1, 1, 2) for table in rope_tables(tokens, 32))
        return q.requires_grad_(), k.requires_grad_(), *tables

    return Entry(liger("rope"), reference, [case(n) for n, _ in SHAPES])


def liger_cross_entropy():
    return Entry(
        liger("cross_entropy"),
        lambda logits, target: F.cross_entropy(logits, target),
        [(values(n, d), labels(n, d)) for n, d in SHAPES],
    )


def liger_fused_linear_cross_entropy():
    return Entry(
        liger("fused_linear_cross_entropy"),
        lambda x, weight, target: F.cross_entropy(x @ weight.T, target),
        [(values(n, 32), values(d, 32, scale=0.2), labels(n, d)) for n, d in SHAPES],
    )


def liger_kl_div():
    def case(n, d):
        log_q, p = (
            values(n, d, trained=False).log_softmax(1),
            values(n, d, trained=False).softmax(1),
        )
        return log_q.requires_grad_(), p

    return Entry(
        lambda log_q, p: liger("kl_div")(log_q, p, reduction="batchmean"),
        lambda log_q, p: F.kl_div(log_q, p, reduction="batchmean"),
        [case(n, d) for n, d in SHAPES],
    )


def mamba_rmsnorm_fn():
    norm = mamba("layernorm_gated", "rmsnorm_fn")
    return Entry(
        lambda x, w, z: norm(x, w, None, z, EPS, norm_before_gate=False),
        lambda x, weight, z: rms_norm(x * F.silu(z), weight),
        [(values(n, d), values(d), values(n, d)) for n, d in SHAPES],
    )


def mamba_swiglu():
    return Entry(
        mamba("k_activations", "swiglu"),
        lambda xy: F.silu(xy.chunk(2, -1)[0]) * xy.chunk(2, -1)[1],
        [(values(n, d),) for n, d in SHAPES],
    )


def mamba_selective_state_update():
    def reference(state, x, dt, A, B, C, D, dt_bias):
        dt = F.softplus(dt + dt_bias)[..., None]
        new = state * (dt * A).exp() + dt * x[..., None] * B[:, None]
        state.copy_(new)
        return ((new * C[:, None]).sum(-1) + D * x).to(x.dtype)

    def case(n, d):
        state, x, dt, B, C = (
            values(*shape, trained=False)
            for shape in [(n, d, 16), (n, d), (n, d), (n, 16), (n, 16)]
        )
        D, dt_bias = (values(d, dtype=torch.float32, trained=False) for _ in range(2))
        return state, x, dt, -torch.rand(d, 16, device=DEVICE), B, C, D, dt_bias

    update = mamba("selective_state_update", "selective_state_update")
    cases = [case(n, d) for n, d in SHAPES]
    return Entry(lambda *a: update(*a[:-1], dt_bias=a[-1], dt_softplus=True), reference, cases)


def mamba_chunk_scan_combined():
    def reference(x, dt, A, B, C):
        """Each token against each earlier one, as in attention."""
        summed = (dt * A).cumsum(1).mT
        decay = (summed[..., None] - summed[..., None, :]).tril().exp().tril()
        scores = (C[:, :, 0] @ B[:, :, 0].mT)[:, None] * decay * dt.mT[:, :, None]
        return (scores.to(x.dtype) @ x.transpose(1, 2)).transpose(1, 2)

    tokens, scan = 50, mamba("ssd_combined", "mamba_chunk_scan_combined")
    dt = (0.2 * torch.rand(2, tokens, 2, device=DEVICE)).requires_grad_()
    A = (-0.5 - torch.rand(2, device=DEVICE)).requires_grad_()
    case = values(2, tokens, 2, 32), dt, A, values(2, tokens, 1, 16), values(2, tokens, 1, 16)
    return Entry(lambda *given: scan(*given, 32), reference, [case])


def flash_layer_norm_fn():
    norm = flash("ops.triton.layer_norm", "layer_norm_fn")
    cases = [(values(n, d), values(d), values(d)) for n, d in SHAPES]
    return Entry(lambda x, w, b: norm(x, w, b, eps=EPS), layer_norm, cases)


def flash_cross_entropy_loss():
    loss = flash("ops.triton.cross_entropy", "cross_entropy_loss")
    return Entry(
        lambda logits, target: loss(logits, target)[0],
        lambda logits, target: F.cross_entropy(logits.float(), target, reduction="none"),
        [(values(n, d), labels(n, d)) for n, d in SHAPES],
    )


def flash_apply_rotary_emb():
    return Entry(
        flash("layers.rotary", "apply_rotary_emb"),
        lambda x, cos, sin: rotated(x, cos[:, None], sin[:, None]),
        [(values(2, n, 3, 64), *rope_tables(n, 32)) for n, _ in SHAPES],
    )


def flash_attn_func():
    def reference(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        scores = q @ k.mT / 128**0.5
        later = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return (scores.masked_fill(later, -torch.inf).softmax(-1) @ v).transpose(1, 2)

    attend = flash("flash_attn_interface", "flash_attn_func")
    cases = [tuple(values(2, n, 3, 128) for _ in "qkv") for n in (2, 37, 300)]
    return Entry(lambda q, k, v: attend(q, k, v, causal=True), reference, cases)


ENTRIES = {
    name: make
    for name, make in list(globals().items())
    if name.startswith(("liger_", "mamba_", "flash_"))
}
