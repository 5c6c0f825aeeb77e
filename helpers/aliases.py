"""Released import paths, and where each module lives now. Both give the very same object."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

MOVED = {
    "chapter.editing": "editing",
    "chapter.hub": "checkpoints.pretrained",
    "chapter.interpreter": "interpreter",
    "chapter.isolated": "isolated",
    "chapter.machine": "chapter.run_facts",
    "chapter.mamba": "systems.mamba2.library",
    "chapter.needs": "needs",
    "chapter.products": "numerics.wide_products",
    "chapter.specforge": "systems.eagle3.specforge",
    "checkpoints.commands": "checkpoints.tensor_commands",
    "checkpoints.megatron": "systems.mamba2.megatron",
    "checkpoints.mixer": "systems.mamba2.mixer_weights",
    "checkpoints.v4_samples": "systems.deepseek_v4.samples",
    "kernels.diagonals": "systems.eagle3.diagonals",
    "kernels.eagle3": "systems.eagle3.attention",
    "kernels.fp8": "systems.deepseek_v4.fp8",
    "kernels.long_scan": "systems.mamba2.long_scan",
    "kernels.mamba_decode": "systems.mamba2.decoder",
    "kernels.o_projection": "systems.deepseek_v4.o_projection",
    "kernels.packing": "systems.mamba2.packing",
    "kernels.rope": "systems.eagle3.rope",
    "kernels.w4a16": "systems.deepseek_v4.w4a16",
    "kernels.w4a4": "systems.deepseek_v4.w4a4",
    "numerics.accuracy": "numerics.diagnosis.arithmetic",
    "numerics.attribution": "numerics.divergence.attribution",
    "numerics.benchmarking": "performance.benchmarking",
    "numerics.finding": "numerics.diagnosis.finding",
    "numerics.history": "numerics.diagnosis.repeated_calls",
    "numerics.isolation": "numerics.diagnosis.neighbours",
    "numerics.jitter": "numerics.rounding.jitter",
    "numerics.layers": "numerics.divergence.layer_errors",
    "numerics.memory": "performance.memory",
    "numerics.parity": "checks.decode",
    "numerics.profiling": "performance.profiling",
    "numerics.results": "performance.benchmark_results",
    "numerics.subject": "numerics.diagnosis.batched_function",
    "numerics.timing": "performance.timing",
    "numerics.tracing": "numerics.divergence.tracing",
    "publish.kernel": "publish.jupyter_kernel",
    "references.deepseek_v4": "systems.deepseek_v4.attention_oracle",
    "references.eagle3": "systems.eagle3.dense_oracle",
    "references.graph": "systems.flash_decode.emulated_graph",
    "references.mamba2": "systems.mamba2.layer_oracle",
    "references.mamba2_lm": "systems.mamba2.model_oracle",
    "references.split_kv": "systems.flash_decode.split_kv",
}
EMPTIED = ("helpers.kernels", "helpers.references")  # packages whose modules have all moved


def home_of(module: str) -> str:
    """The present name of a module, given its name in any release."""
    for old, new in MOVED.items():
        if f"{module}.".startswith(f"helpers.{old}."):
            return module.replace(old, new, 1)
    return module


def released_name(module: str) -> str:
    """The other way round."""
    for old, new in MOVED.items():
        if f"{module}.".startswith(f"helpers.{new}."):
            return module.replace(new, old, 1)
    return module


class AliasFinder:
    """Answers an import of an old path with the module from its new one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in EMPTIED:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(Path(__file__).with_name(name.split(".")[1]))]
            return spec
        moved = name.startswith("helpers.") and home_of(name) != name
        return ModuleSpec(name, self) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(home_of(module.__name__))
