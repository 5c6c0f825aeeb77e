"""Reading what Inductor generates. Only one test compiles a kernel, since that is slow."""

import pytest
import torch

from helpers.performance.generated_code import compile_and_read, read_code

QUICK = {"compile_threads": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}

# The layout of a module for a GPU, as torch 2.11 writes it, with the kernels' bodies cut short.
FOR_A_GPU = """
# kernel path: INDUCTOR_CACHE/ab/first.py
triton_red_fused_amax_0 = async_compile.triton('triton_red_fused_amax_0', '''
import triton
@triton_heuristics.reduction(filename=__file__)
@triton.jit
def triton_red_fused_amax_0(in_ptr0, out_ptr0):
    tl.store(out_ptr0 + (x0), tmp4, xmask)
''', device_str='cuda')

# kernel path: INDUCTOR_CACHE/cd/second.py
triton_per_fused_amax_1 = async_compile.triton('triton_per_fused_amax_1', '''
@triton.jit
def triton_per_fused_amax_1(in_ptr0, out_ptr0):
    tl.store(out_ptr0 + (x0), tmp3, xmask)
''', device_str='cuda')

class Runner:
    def call(self, args):
        arg0_1, = args
        args.clear()
        assert_size_stride(arg0_1, (4, 9000), (9000, 1))
        with torch.cuda._DeviceGuard(0):
            torch.cuda.set_device(0)
            buf0 = empty_strided_cuda((4, 1, 2), (2, 8, 1), torch.float32)
            # Topologically Sorted Source Nodes: [best], Original ATen: [aten.amax]
            stream0 = get_raw_stream(0)
            triton_red_fused_amax_0.run(arg0_1, buf0, stream=stream0)
            buf1 = empty_strided_cuda((4, 1), (1, 4), torch.bfloat16)
            triton_per_fused_amax_1.run(buf0, buf1, stream=stream0)
            del buf0
        return (buf1, )

def get_args():
    return [empty_strided_cuda((4, 9000), (9000, 1), torch.bfloat16)]
"""


def test_a_module_for_a_gpu_is_read_without_its_paths():
    code = read_code(FOR_A_GPU)
    assert code.kinds == ["looped", "persistent"]
    assert code.buffers == [("(4, 1, 2)", "float32"), ("(4, 1)", "bfloat16")]
    assert code.kernels["triton_per_fused_amax_1"].splitlines() == [
        "def triton_per_fused_amax_1(in_ptr0, out_ptr0):",
        "    tl.store(out_ptr0 + (x0), tmp3, xmask)",
    ]
    starts = [line.split()[0].partition(".")[0] for line in code.host.splitlines()]
    first, second = code.kernels
    assert starts == ["arg0_1,", "buf0", first, "buf1", second, "return"]
    assert "INDUCTOR_CACHE" not in repr(code)


def test_other_text_is_refused():
    with pytest.raises(ValueError, match="no Python module of Inductor's"):
        read_code("print('hello')")


def test_the_code_is_that_of_the_function_which_is_returned():
    x = torch.arange(40.0).view(2, 20)
    compiled, code = compile_and_read(lambda x: (x * 3).amax(dim=1), x, options=QUICK)
    assert compiled(x).tolist() == [57, 117]
    assert (code.kinds, code.buffers) == (["C++"], [("(2, )", "float32")])
    ((name, source),) = code.kernels.items()
    assert name in code.host and source.startswith('extern "C"') and "3.0" in source


def test_each_use_compiles_afresh_and_leaves_earlier_ones_compiled():
    with torch._dynamo.config.patch(recompile_limit=1):
        made = [
            compile_and_read(torch.mm, torch.eye(n), torch.eye(n), options=QUICK) for n in (20, 30)
        ]
    assert [code.buffers for _, code in made] == [[(f"({n}, {n})", "float32")] for n in (20, 30)]
    assert all(not code.kernels and "extern_kernels.mm" in code.host for _, code in made)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert made[0][0](torch.eye(20), torch.eye(20)).trace() == 20


def test_it_is_an_error_if_nothing_was_compiled():
    with pytest.raises(RuntimeError, match="generated no code"):
        compile_and_read(lambda x: x, torch.ones(2), options=QUICK)
