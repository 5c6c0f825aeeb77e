"""The Kernel Casebook's toolkit.

Names load on first use. That keeps the command line quick, and it keeps a notebook's record from
depending on modules that the notebook never touches.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from helpers.checkpoints.weights import load_weight
    from helpers.numerics.benchmarking import benchmark
    from helpers.numerics.comparison import compare
    from helpers.numerics.diagnosis import diagnose
    from helpers.numerics.divergence import first_divergence
    from helpers.numerics.parity import check_decode
    from helpers.numerics.shrinking import shrink

__all__ = [
    "benchmark",
    "check_decode",
    "compare",
    "diagnose",
    "first_divergence",
    "load_weight",
    "shrink",
]

_HOMES = {
    "benchmark": "numerics.benchmarking",
    "check_decode": "numerics.parity",
    "compare": "numerics.comparison",
    "diagnose": "numerics.diagnosis",
    "first_divergence": "numerics.divergence",
    "load_weight": "checkpoints.weights",
    "shrink": "numerics.shrinking",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'helpers' has no attribute {name!r}")
    return getattr(import_module(f"helpers.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
