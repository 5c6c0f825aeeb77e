"""`check_kernel` on a GPU: python -m pytest --noconftest tests/gpu/kernel_checks.py

A plain pytest does not collect this, because its tests run Triton's interpreter.
"""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaConfig

from helpers import check_kernel
from helpers.systems.eagle3.attention import Eagle3Attention
from tests.checks.kernels import rms_norm
from tests.systems.our_kernels import OURS

SHAPES = ((300, 200), (2, 12))
ON_A_GPU = rms_norm.FAULTS | {"adds without atomics": {"gradient"}}  # a real race loses sums


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cases():
    return [(torch.randn(64, 256, device="cuda"),)]


@pytest.mark.parametrize("make", OURS)
def test_our_kernels(make):
    report = check_kernel(*make("cuda"))
    print(report)
    report.assert_ok(require=["layout", "reads-out-of-bounds", "graph-replay"])


def test_eagle3_trains_after_a_first_call_in_inference_mode():
    layer = Eagle3Attention(LlamaConfig(hidden_size=128, num_attention_heads=2)).cuda().bfloat16()
    x = torch.randn(1, 9, 256).cuda().bfloat16()
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    assert layer.q_proj.weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_right_norm_passes(dtype):
    given = rms_norm.cases(dtype, "cuda", SHAPES)
    report = check_kernel(rms_norm.planted(), rms_norm.reference, given)
    report.assert_ok(require=["layout", "uninitialised", "overwrites-saved", "graph-replay"])


@pytest.mark.parametrize("fault", ON_A_GPU)
def test_a_planted_fault_is_found(fault):
    given = rms_norm.cases(torch.float32, "cuda", SHAPES)
    report = check_kernel(rms_norm.planted(fault), rms_norm.reference, given)
    assert ON_A_GPU[fault] <= report.findings, report


def test_a_value_that_capture_freezes(cases):
    scales = {}

    def kernel(x):
        if not torch.cuda.is_current_stream_capturing():
            scales[x.data_ptr()] = x.abs().amax()
        return x / scales[x.data_ptr()]

    assert check_kernel(kernel, lambda x: x / x.abs().amax(), cases).findings == {"graph-replay"}


def test_a_buffer_that_only_the_host_clears(cases):
    total = torch.zeros(256, device="cuda")

    def kernel(x):
        if not torch.cuda.is_current_stream_capturing():
            total.zero_()
        return total.add_(x.sum(0)).clone()

    assert check_kernel(kernel, lambda x: x.sum(0), cases).findings == {"graph-replay"}


@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: torch.cuda.synchronize()])
def test_a_kernel_that_cannot_be_captured_is_skipped_and_the_gpu_goes_on(wait, cases):
    report = check_kernel(lambda x: (wait(x), x.sin())[1], torch.sin, cases)
    assert report.ok and "cannot be captured" in report.reasons["graph-replay"]
    assert torch.randn(4, device="cuda").isfinite().all()
    check_kernel(torch.sin, torch.sin, cases).assert_ok(require="graph-replay")


def test_a_compiled_kernel_passes():
    def reference(x, weight):
        return F.silu(x @ weight).softmax(-1)

    given = [[torch.randn(32, 32, device="cuda").bfloat16().requires_grad_() for _ in range(2)]]
    check_kernel(torch.compile(reference), reference, given, layouts="misaligned").assert_ok()


def test_a_fault_on_the_gpu_is_a_finding_and_no_refusal():
    script = """
import torch
from helpers import check_kernel
from helpers.systems.eagle3.attention import Eagle3Attention
def kernel(x):
    return x[torch.arange(8, device="cuda") + (0 if x.is_contiguous() else 99)]
print(*check_kernel(kernel, torch.clone, [(torch.randn(8, device="cuda"),)]).findings)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["crash"], done.stderr
