"""What the quick build compiles of each package, and what stands in for the rest.

The packages' own C++ is compiled unchanged. A kernel that is left out becomes a function that
raises an error, so a quick build never computes something else in its place.
"""

import re
from pathlib import Path
from typing import NamedTuple

# Each is a pass, a head size, a dtype and a mask. cuda-graph-decode uses those of size 64, where a
# decoding step counts as having no mask, and eagle3-attention those of size 128.
FLASH_KERNELS = (
    "fwd_hdim64_fp16",
    "fwd_hdim64_fp16_causal",
    "fwd_split_hdim64_fp16",
    "fwd_split_hdim64_fp16_causal",
    "fwd_hdim128_bf16_causal",
    "fwd_split_hdim128_bf16_causal",
    "bwd_hdim128_bf16_causal",
)
FLASH_FEATURES_OFF = ("DROPOUT", "ALIBI", "SOFTCAP", "LOCAL", "UNEVEN_K")
FLASH_FUNCTIONS = {
    "fwd": "run_mha_fwd_",
    "fwd_split": "run_mha_fwd_splitkv_dispatch",
    "bwd": "run_mha_bwd_",
}
FLASH_DTYPES = {"fp16": "cutlass::half_t", "bf16": "cutlass::bfloat16_t"}
CONV_DTYPES = ("float", "at::Half", "at::BFloat16")

# torch turns off CUDA's own 16-bit arithmetic, which these kernels use.
FAST_16_BIT = [
    *("--use_fast_math", "--expt-extended-lambda"),
    *("-U__CUDA_NO_HALF_OPERATORS__", "-U__CUDA_NO_HALF2_OPERATORS__"),
    *("-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"),
]


class Recipe(NamedTuple):
    """One wheel. Paths start from `root`, and `left_out` is C++ to compile with the sources."""

    name: str
    root: Path
    extension: str
    sources: list[str]
    includes: list[str]
    flags: list[str]
    cuda_flags: list[str]
    left_out: str


def flash_attn(root: Path) -> Recipe:
    folder = "csrc/flash_attn/src"
    stubs = []
    for file in sorted((root / folder).glob("flash_*_sm80.cu")):
        parts = re.fullmatch(r"flash_((\w+)_hdim(\d+)_(\w+16)(_causal)?)_sm80", file.stem)
        if parts and parts[1] not in FLASH_KERNELS:
            kernel, way, size, dtype, causal = parts.groups()
            choice = f"{FLASH_DTYPES[dtype]}, {size}, {'true' if causal else 'false'}"
            function = f"{FLASH_FUNCTIONS[way]}<{choice}>(Flash_{way[:3]}_params &, cudaStream_t)"
            stubs.append(_refusal(function, f"flash-attn's kernel {kernel}"))
    headers = "#include <cutlass/numeric_types.h>", '#include "flash.h"'
    return Recipe(
        "flash-attn",
        root,
        "flash_attn_2_cuda",
        ["csrc/flash_attn/flash_api.cpp", *(f"{folder}/flash_{k}_sm80.cu" for k in FLASH_KERNELS)],
        ["csrc/flash_attn", folder, "csrc/cutlass/include"],
        [f"-DFLASHATTENTION_DISABLE_{feature}" for feature in FLASH_FEATURES_OFF],
        FAST_16_BIT,
        "\n".join([*headers, "namespace FLASH_NAMESPACE {", *stubs, "}"]),
    )


def fused_dense_lib(flash_root: Path) -> Recipe:
    root, sources = flash_root / "csrc/fused_dense_lib", ["fused_dense.cpp", "fused_dense_cuda.cu"]
    return Recipe("fused-dense-lib", root, "fused_dense_lib", sources, [], [], [], "")


def causal_conv1d(root: Path) -> Recipe:
    """Return a recipe without the backward pass, which is unused and the slowest to compile."""
    lines = ["#include <ATen/ATen.h>", "#include <cuda_runtime.h>", "struct ConvParamsBwd;"]
    arguments = "(ConvParamsBwd &, cudaStream_t)"
    for name in ("causal_conv1d_bwd_cuda", "causal_conv1d_channellast_bwd_cuda"):
        lines.append(f"template <typename, typename> void {name}{arguments};")
        lines += [
            _refusal(f"{name}<{x}, {weight}>{arguments}", "causal-conv1d's backward pass")
            for x in CONV_DTYPES
            for weight in CONV_DTYPES
        ]
    sources = [f"csrc/causal_conv1d{part}" for part in (".cpp", "_fwd.cu", "_update.cu")]
    flags = [*FAST_16_BIT, "-U__CUDA_NO_BFLOAT16_OPERATORS__", "-U__CUDA_NO_BFLOAT162_OPERATORS__"]
    return Recipe(
        "causal-conv1d", root, "causal_conv1d_cuda", sources, ["csrc"], [], flags, "\n".join(lines)
    )


def _refusal(function: str, what: str) -> str:
    message = f"the quick build leaves out {what}; `make kernels` builds everything"
    return f'template <> void {function} {{ TORCH_CHECK(false, "{message}"); }}'
