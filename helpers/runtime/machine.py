"""Facts about this process and the machine under it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import resource
import sys
from functools import cache
from typing import Any

from helpers.runtime.process import run_captured

PACKAGES = (
    *("torch", "triton", "transformers", "mamba-ssm", "causal-conv1d", "flash-attn", "specforge"),
    *("liger-kernel", "safetensors", "numpy", "papermill"),
)
# A package that is installed without its compiled extension cannot use the GPU.
EXTENSIONS = {
    "causal-conv1d": "causal_conv1d_cuda",
    "flash-attn": "flash_attn_2_cuda",
    "fused-dense-lib": "fused_dense_lib",
}
MATMUL_FLAGS = (
    "fp32_precision",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction_split_k",
    "allow_fp16_accumulation",
)

KEEP_AUTOTUNING = {"TRITON_CACHE_AUTOTUNING": "1"}  # on disk, beside the compiled kernels

chosen: dict[str, Any] = {}  # the device and seed that a notebook started with
peaks = {"gpu": 0}  # the GPU's high-water mark before its counter was last reset


def version(package: str | None) -> str | None:
    """Return the installed version, or None."""
    try:
        return importlib.metadata.version(package) if package else None
    except importlib.metadata.PackageNotFoundError:
        return None


@cache
def library_versions() -> dict[str, str]:
    """Return the installed versions of the libraries that decide a numerical result."""
    return {name: found for name in ("torch", "triton", "transformers") if (found := version(name))}


def has(package: str) -> bool:
    """Return whether the package is installed, with its compiled extension if it has one."""
    if package in EXTENSIONS:
        return importlib.util.find_spec(EXTENSIONS[package]) is not None
    return version(package) is not None


def cores() -> int:
    """Return the cores that this process may use."""
    return len(os.sched_getaffinity(0))


def driver() -> str | None:
    """Return the NVIDIA driver's version, or None."""
    return next(iter(_ask_driver("driver_version")), None)


def free_gpu_gib() -> float:
    """Return the free memory of the GPU that a run would use, or 0, without starting CUDA."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    free = _ask_driver("memory.free", f"--id={visible}") if visible else []
    return int(free[0]) / 1024 if free and free[0].isdigit() else 0


def _ask_driver(field: str, *options: str) -> list[str]:
    """Return nvidia-smi's answer for each GPU."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *options]
    try:
        ended = run_captured(query, timeout=20)
    except OSError:  # there is no driver
        return []
    return [line.strip() for line in ended.stdout.splitlines()] if ended.status == 0 else []


def installed_digest() -> str:
    """Return a digest of the name and version of every installed package."""
    found = sorted({f"{one.name}=={one.version}" for one in importlib.metadata.distributions()})
    return hashlib.sha256("\n".join(found).encode()).hexdigest()[:16]


def installation() -> dict[str, Any]:
    """Return the part of a run's environment that is known even if its kernel has died."""
    return {
        "python": platform.python_version(),
        "cpu": f"{platform.machine()}, {os.cpu_count()} cores",
        "packages": {name: found for name in PACKAGES if (found := version(name))},
        "cards": _ask_driver("name") if os.environ.get("CUDA_VISIBLE_DEVICES") != "" else [],
        **dict.fromkeys(["card", "driver", "cuda", "seed", "matmul"]),
        **dict.fromkeys(["peak_host_bytes", "peak_gpu_bytes"]),
    }


def snapshot() -> dict[str, Any]:
    """Return the environment of this process, as a run stores it. `card` is None on a CPU."""
    facts = installation() | {"seed": chosen.get("seed")}
    facts["peak_host_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if (torch := sys.modules.get("torch")) is None:
        return facts
    facts["matmul"] = {
        flag: getattr(torch.backends.cuda.matmul, flag, None) for flag in MATMUL_FLAGS
    }
    if torch.cuda.is_initialized() and chosen.get("device") != "cpu":
        facts |= {
            "card": torch.cuda.get_device_name(),
            "driver": driver(),
            "cuda": torch.version.cuda,
            "peak_gpu_bytes": max(peaks["gpu"], torch.cuda.max_memory_allocated()),
        }
    return facts
