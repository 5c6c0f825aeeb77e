"""Records of format 1, which hold no data and know their code by whole cells and modules."""

from collections.abc import Mapping
from pathlib import Path

from nbformat import NotebookNode

from helpers.publish.notebooks import code_of, digest
from helpers.publish.records.staleness.basis import difference

EMPTIED = ("helpers.kernels", "helpers.references")  # packages whose modules have all moved
# For each module that has moved, the name that format 1 knows it by.
NAMES_IN_FORMAT_1 = {
    "checkpoints.tensor_commands": "checkpoints.commands",
    "systems.mamba2.megatron": "checkpoints.megatron",
    "systems.mamba2.mixer_weights": "checkpoints.mixer",
    "systems.deepseek_v4.samples": "checkpoints.v4_samples",
    "systems.eagle3.diagonals": "kernels.diagonals",
    "systems.eagle3.attention": "kernels.eagle3",
    "systems.deepseek_v4.fp8": "kernels.fp8",
    "systems.mamba2.long_scan": "kernels.long_scan",
    "systems.mamba2.decoder": "kernels.mamba_decode",
    "systems.deepseek_v4.o_projection": "kernels.o_projection",
    "systems.mamba2.packing": "kernels.packing",
    "systems.eagle3.rope": "kernels.rope",
    "systems.deepseek_v4.w4a16": "kernels.w4a16",
    "systems.deepseek_v4.w4a4": "kernels.w4a4",
    "systems.deepseek_v4.attention_oracle": "references.deepseek_v4",
    "systems.eagle3.dense_oracle": "references.eagle3",
    "systems.flash_decode.emulated_graph": "references.graph",
    "systems.mamba2.layer_oracle": "references.mamba2",
    "systems.mamba2.model_oracle": "references.mamba2_lm",
    "systems.flash_decode.split_kv": "references.split_kv",
}


def changed_cell(record: NotebookNode, source: NotebookNode) -> str | None:
    """Return how today's code cells differ from the record's, exercises apart, if they do."""
    return difference(code_of(record), code_of(source))


def changed_modules(recorded: Mapping[str, str], package: Path) -> list[str]:
    """Return the modules, by their names in the record, whose digest is no longer the record's."""
    now = dict.fromkeys(EMPTIED, digest(""))
    for path in sorted(package.rglob("[!.]*.py")):
        name = ".".join(("helpers", *path.relative_to(package).with_suffix("").parts))
        name = _name_in_format_1(name.removesuffix(".__init__"))
        if name in recorded:
            now[name] = digest(path.read_bytes())
    return [name for name, code in recorded.items() if now.get(name) != code]


def _name_in_format_1(module: str) -> str:
    for now, then in NAMES_IN_FORMAT_1.items():
        if f"{module}.".startswith(f"helpers.{now}."):
            return module.replace(now, then, 1)
    return module
