"""The Kernel Casebook's toolkit.

Names load on first use, which keeps the command line quick.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from helpers import aliases, usage

if TYPE_CHECKING:
    from helpers.checkpoints.weights import load_weight
    from helpers.checks.decode import check_decode
    from helpers.checks.kernels.kernel_check import check_kernel
    from helpers.checks.models.consistency import check_model
    from helpers.checks.models.tiny import tiny_model
    from helpers.checks.precision.precision_check import check_precision
    from helpers.checks.releases.calling import in_release, in_releases
    from helpers.checks.samplers.sampler_check import check_sampler
    from helpers.numerics.comparison import compare
    from helpers.numerics.diagnosis.experiments import diagnose
    from helpers.numerics.divergence.saving import trace
    from helpers.numerics.divergence.search import first_divergence
    from helpers.numerics.nonfinite import first_nonfinite
    from helpers.numerics.shrinking import shrink
    from helpers.performance.benchmarking import benchmark

__all__ = [
    "benchmark",
    "check_decode",
    "check_kernel",
    "check_model",
    "check_precision",
    "check_sampler",
    "compare",
    "diagnose",
    "first_divergence",
    "first_nonfinite",
    "in_release",
    "in_releases",
    "load_weight",
    "shrink",
    "tiny_model",
    "trace",
]

_HOMES = {
    "benchmark": "performance.benchmarking",
    "check_decode": "checks.decode",
    "check_kernel": "checks.kernels.kernel_check",
    "check_model": "checks.models.consistency",
    "check_precision": "checks.precision.precision_check",
    "check_sampler": "checks.samplers.sampler_check",
    "compare": "numerics.comparison",
    "diagnose": "numerics.diagnosis",
    "first_divergence": "numerics.divergence",
    "first_nonfinite": "numerics.nonfinite",
    "in_release": "checks.releases.calling",
    "in_releases": "checks.releases.calling",
    "load_weight": "checkpoints.weights",
    "shrink": "numerics.shrinking",
    "tiny_model": "checks.models.tiny",
    "trace": "numerics.divergence.saving",
}

usage.watch_if_asked()
sys.meta_path.insert(0, aliases.AliasFinder())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'helpers' has no attribute {name!r}")
    return getattr(import_module(f"helpers.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
