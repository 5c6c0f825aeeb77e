"""A Triton RMSNorm, in which a bug can be planted by name."""

import torch
import triton
import triton.language as tl

EPS = tl.constexpr(1e-5)


def reference(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS.value) * weight).to(
        x.dtype
    )


def cases(dtype=torch.float32, device="cpu", shapes=((5, 50), (2, 12))):
    def values(*shape):
        return torch.randn(shape).to(device, dtype).requires_grad_()

    return [(values(rows, width), values(width)) for rows, width in shapes]


@triton.jit
def forward(x, w, y, scales, width, BUG: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside, last = column < width, row == tl.num_programs(0) - 1
    read = inside
    if BUG == "reads past the last row":
        read = inside | last
    values = tl.load(x + row * width + column, read, 0.0).to(tl.float32)
    mean = tl.sum(values * values) / width
    if BUG == "divides by the block":
        mean = tl.sum(values * values) / BLOCK
    scale = 1 / tl.sqrt(mean + EPS)
    if BUG == "epsilon outside the root":
        scale = 1 / (tl.sqrt(mean) + 100 * EPS)
    written = inside
    if BUG == "writes past the last row":
        written = inside | last
    tl.store(scales + row, scale)
    tl.store(y + row * width + column, values * scale * tl.load(w + column, inside, 0.0), written)
    if BUG == "normalises its input in place":
        tl.store(x + row * width + column, values * scale, inside)
        tl.store(scales + row, 1.0)


@triton.jit
def backward(x, w, scales, dy, dx, dw, width, BUG: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside, scale = column < width, tl.load(scales + row)
    normed = tl.load(x + row * width + column, inside, 0.0).to(tl.float32) * scale
    grad_output = tl.load(dy + row * width + column, inside, 0.0).to(tl.float32)
    if BUG == "takes the first row's gradient":
        grad_output = tl.load(dy + column, inside, 0.0).to(tl.float32)
    scaled = grad_output * tl.load(w + column, inside, 0.0)
    result = (scaled - normed * tl.sum(scaled * normed) / width) * scale
    tl.store(dx + row * width + column, result, inside)
    if BUG == "adds without atomics":
        tl.store(dw + column, tl.load(dw + column, inside) + grad_output * normed, inside)
    else:
        tl.atomic_add(dw + column, grad_output * normed, inside)
    if BUG == "clears what it saved":
        tl.store(scales + row, 0.0)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bug):
        if bug == "refuses other layouts":
            assert x.is_contiguous() and weight.is_contiguous(), "it must be contiguous"
        x = x if bug == "ignores the input's strides" else x.contiguous()
        weight = weight if bug == "ignores the weight's strides" else weight.contiguous()
        (rows, width), ctx.bug = x.shape, bug
        y, scales = x.new_empty(x.shape), x.new_empty(rows, dtype=torch.float32)
        forward[(rows,)](x, weight, y, scales, width, bug, triton.next_power_of_2(width))
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx, dy):
        (x, weight, scales), bug = ctx.saved_tensors, ctx.bug
        dy = dy if bug == "ignores the gradient's strides" else dy.contiguous()
        rows, width = x.shape
        dx = dy if bug == "overwrites grad_output" else x.new_empty(x.shape)
        make = x.new_empty if bug == "adds to empty memory" else x.new_zeros
        dw, block = make(width, dtype=torch.float32), triton.next_power_of_2(width)
        backward[(rows,)](x, weight, scales, dy, dx, dw, width, bug, block)
        return dx, None if bug == "gives the weight no gradient" else dw.to(weight.dtype), None


def planted(bug=""):
    return lambda x, weight: RMSNorm.apply(x, weight, bug)


BUGS = {
    "divides by the block": {"inaccurate", "gradient"},
    "epsilon outside the root": {"inaccurate", "gradient"},
    "reads past the last row": {"reads-out-of-bounds"},
    "writes past the last row": {"writes-out-of-bounds"},
    "normalises its input in place": {"overwrites-input", "gradient"},
    "ignores the input's strides": {"layout"},
    "ignores the weight's strides": {"layout"},
    "ignores the gradient's strides": {"layout"},
    "takes the first row's gradient": {"gradient"},
    "gives the weight no gradient": {"gradient"},
    "adds to empty memory": {"uninitialised"},
    "adds without atomics": {"race"},
    "clears what it saved": {"overwrites-saved"},
    "overwrites grad_output": {"overwrites-gradient"},
}
