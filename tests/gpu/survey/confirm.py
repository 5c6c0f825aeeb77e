"""Show each kind of finding again in a few lines of PyTorch, without `check_kernel`.

Each function takes a kernel, its reference and one case. It says what it saw, or else gives None.
"""

import torch

WRONG = 0.1  # a relative error far beyond bfloat16's rounding


def fresh(case):
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in case]


def passes(kernel, inputs, lay_out=lambda grad_output: grad_output, times=1):
    """Return the outputs, each grad_output with a copy, and each backward pass's results."""
    outputs = kernel(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    kept, leaves = [y.detach().clone() for y in outputs], [x for x in inputs if x.requires_grad]
    torch.manual_seed(1)
    drawn = [(torch.randn(y.shape) + 2 * (y.ndim == 0)).bfloat16().to(y) for y in outputs]
    gradients, grad_outputs = [], []
    for _ in range(times if leaves else 0):
        grad_outputs = [lay_out(grad_output.clone()) for grad_output in drawn]
        found = torch.autograd.grad(outputs, leaves, grad_outputs, retain_graph=True)
        gradients.append([gradient.clone() for gradient in found])
    return kept, list(zip(grad_outputs, drawn, strict=False)), gradients or [[]]


def gap(actual, expected):
    pairs = zip(actual, expected, strict=True)
    errors = (
        (a.double() - e.double()).norm() / e.double().norm().clamp(min=1e-6) for a, e in pairs
    )
    return max((float(error.nan_to_num(torch.inf)) for error in errors), default=0.0)


def dtype(kernel, reference, case):
    ours, theirs = (passes(function, fresh(case))[0] for function in (kernel, reference))
    for actual, expected in zip(ours, theirs, strict=True):
        if actual.dtype != expected.dtype:
            return f"it returns {actual.dtype}, and PyTorch {expected.dtype}"


def overwrites_input(kernel, reference, case):
    inputs = fresh(case)
    passes(kernel, inputs)
    for place, (after, before) in enumerate(zip(inputs, case, strict=True)):
        if not torch.equal(after, before):
            return f"argument {place} differs from its copy by {gap([after], [before]):.2g}"


def overwrites_gradient(kernel, reference, case):
    for lay_out in (torch.clone, heads_last):
        for after, before in passes(kernel, fresh(case), lay_out)[1]:
            if not torch.equal(after, before):
                return f"grad_output differs from its copy by {gap([after], [before]):.2g}"


def overwrites_saved(kernel, reference, case):
    first, second = passes(kernel, fresh(case), times=2)[2]
    if (error := gap(second, first)) > WRONG:
        return f"a second backward pass differs from the first by {error:.2g}"


def heads_last(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim > 2 else x


def transposed(x):
    return x.mT.contiguous().mT if x.ndim > 1 else x


def wider_rows(x):
    return torch.cat([x, torch.zeros_like(x)], -1)[..., : x.shape[-1]] if x.ndim > 1 else x


def every_other(x):
    return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]


def layout(kernel, reference, case):
    outputs, _, (gradients,) = passes(kernel, fresh(case))
    seen = []
    for lay_out in (transposed, wider_rows, every_other, heads_last):
        for place in [*range(len(case)), None]:
            inputs = fresh(case)
            if place is not None:
                inputs[place] = lay_out(inputs[place].detach()).requires_grad_(
                    case[place].requires_grad
                )
            try:
                ys, _, (grads,) = passes(kernel, inputs, lay_out if place is None else torch.clone)
            except (AssertionError, RuntimeError, ValueError):
                continue
            forward, backward = gap(ys, outputs), gap(grads, gradients)
            if max(forward, backward) > WRONG:
                what = "grad_output" if place is None else f"argument {place}"
                moved = f"outputs move by {forward:.2g}, gradients by {backward:.2g}"
                seen.append(f"{what}, {lay_out.__name__}: {moved}")
    return "; ".join(seen) or None


def spread(kernel, case):
    runs = [passes(kernel, fresh(case)) for _ in range(100)]
    results = [[*outputs, *gradients] for outputs, _, (gradients,) in runs]
    return max(gap(result, results[1]) for result in results[2:])


def rounding(kernel, reference, case):
    if error := spread(kernel, case):
        return f"100 calls differ by up to {error:.2g}"


def nondeterministic(kernel, reference, case):
    if (error := spread(kernel, case)) > 2 * torch.finfo(case[0].dtype).eps:
        return f"100 calls differ by up to {error:.2g}, which is over two ULPs of the dtype"


def gradient(kernel, reference, case):
    wide = [x.double() if x.is_floating_point() else x for x in case]
    runs = [(reference, wide), (kernel, case), (reference, case)]
    exact, ours, theirs = (passes(function, fresh(inputs))[2][0] for function, inputs in runs)
    if gap(ours, exact) > 4 * gap(theirs, exact):
        return f"it is {gap(ours, exact):.2g} from float64, and PyTorch is {gap(theirs, exact):.2g}"


def crash(kernel, reference, case):
    shifted = torch.cat([case[0].new_zeros(1), case[0].detach().flatten()])[1:].view(case[0].shape)
    try:
        kernel(shifted, *case[1:])
        torch.cuda.synchronize()
    except RuntimeError as error:
        if "CUDA error" in str(error):  # anything else is a refusal, and confirms no crash
            return f"argument 0, one element off its alignment: {str(error).splitlines()[0]}"
