"""Merge the PEFT adapter that `from_pretrained` would apply to a folder's weights."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from jaxtyping import Float32
from torch import Tensor

from helpers.checkpoints.files import read_json
from helpers.checkpoints.formats import group_by_module
from helpers.checkpoints.reader import ADAPTER, Checkpoint
from helpers.checkpoints.shards import Entry, read_header
from helpers.runtime.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")  # their c_attn, c_fc and c_proj are not Linear
# The settings that `merged` follows, or that leave the formula W + scaling * B @ A as it is.
UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "lora_bias", "lora_dropout", "init_lora_weights", "peft_type"),
    *("task_type", "base_model_name_or_path", "revision", "inference_mode", "peft_version"),
    *("auto_mapping", "megatron_core", "qalora_group_size"),
}
PLAIN_INITS = (True, False, "gaussian", "orthogonal")  # PiSSA and others change the base weight


class Adapter:
    """An adapter's settings, and its tensors by the module of the checkpoint that they change."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.settings = read_json(checkpoint.folder / ADAPTER_CONFIG)
        if not os.path.lexists(checkpoint.folder / ADAPTER):
            raise self.refusal(f"its weights are not in {ADAPTER}")
        if self.settings.get("layer_replication"):
            raise self.refusal("its layer_replication renumbers the layers")
        modules = group_by_module(checkpoint).keys()
        self.changes: dict[str, dict[str, Entry]] = defaultdict(dict)
        for key, entry in read_header(checkpoint.folder / ADAPTER).items():
            module, rest = self._place(key.removeprefix("base_model.model."), modules)
            if not rest.endswith("bias"):
                self.changes[module][rest.removeprefix("base_layer.")] = entry

    def refusal(self, why: str) -> InputError:
        """Return the error for an adapter that cannot be merged."""
        base = self.checkpoint.index or self.checkpoint.folder / self.checkpoint.shards[0]
        return InputError(
            f"{self.checkpoint.folder}: the adapter there is not applied here, as {why}; merge it "
            f"with peft's merge_and_unload, or give {base} for the weights without it"
        )

    def merged(self, module: str, weight: Float32[Tensor, "..."]) -> Float32[Tensor, "..."]:
        """Return the weight with a plain LoRA added, or the copy that the adapter trained."""
        if module not in self.changes:
            return weight
        self._require_plain_lora()
        parts = {name: entry.read().float() for name, entry in self.changes[module].items()}
        base = parts.pop("weight", weight)
        if base.shape != weight.shape:
            raise self.refusal(f"its {module} has another shape")
        if not parts:
            return base
        if parts.keys() == {"lora_A.weight", "lora_B.weight"}:
            down, up = parts["lora_A.weight"], parts["lora_B.weight"]
            conv1d = self.checkpoint.config.get("model_type") in CONV1D_MODELS
            transposed = ".c_" in module if conv1d else bool(self.settings.get("fan_in_fan_out"))
        elif parts.keys() == {"lora_embedding_A", "lora_embedding_B"}:
            down, up, transposed = parts["lora_embedding_A"], parts["lora_embedding_B"], True
        else:
            raise self.refusal(f"it gives {module} {', '.join(sorted(parts))}")
        rank, scaling = self._rank_and_scaling(self.changes[module])
        rows, columns = (*base.shape, 0, 0)[:2]
        wanted = ((columns, rank), (rank, rows)) if transposed else ((rows, rank), (rank, columns))
        if base.ndim != 2 or (up.shape, down.shape) != wanted:
            raise self.refusal(f"its factors for {module} do not fit a matrix and rank {rank}")
        delta = scaling * (up @ down)
        return base + (delta.T if transposed else delta)

    def _place(self, key: str, modules: Collection[str]) -> tuple[str, str]:
        """Return the checkpoint's module for an adapter's tensor, and the rest of its name."""
        path = key
        while path := path.rpartition(".")[0]:
            # GPT-2's and BERT's files may lack the first part of the model's names.
            for module in (path, path.partition(".")[2]):
                if module in modules:
                    return module, key.removeprefix(f"{path}.")
        raise self.refusal(f"its {key} belongs to no module of these files, by name")

    def _require_plain_lora(self) -> None:
        if (kind := self.settings.get("peft_type")) != "LORA":
            raise self.refusal(f"it is {kind}, and only LoRA is merged")
        if (init := self.settings.get("init_lora_weights", True)) not in PLAIN_INITS:
            raise self.refusal(f"its init_lora_weights={init!r} may change the base weights")
        for name, value in self.settings.items():
            if value and name not in UNDERSTOOD:
                raise self.refusal(f"it sets {name}")

    def _rank_and_scaling(self, parts: Mapping[str, Entry]) -> tuple[int, float]:
        key = next(entry.name for name, entry in parts.items() if name.startswith("lora_"))
        module = key.removeprefix("base_model.model.").rpartition(".lora_")[0]

        def setting(patterns: str, default: str) -> Any:
            found = (self.settings.get(patterns) or {}).items()
            matches = (value for end, value in found if re.fullmatch(rf"(.*\.)?({end})", module))
            return next(matches, self.settings[default])

        try:
            rank, alpha = setting("rank_pattern", "r"), setting("alpha_pattern", "lora_alpha")
            return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
        except (
            AttributeError,
            ArithmeticError,
            KeyError,
            TypeError,
            ValueError,
            re.error,
        ) as error:
            raise self.refusal("it has no valid r and lora_alpha") from error


def adapter_of(checkpoint: Checkpoint) -> Adapter | None:
    """Return the adapter beside a folder's weights. A file that is named is taken as it is."""
    beside = checkpoint.is_folder and checkpoint.shards != [ADAPTER]
    has_one = beside and os.path.lexists(checkpoint.folder / ADAPTER_CONFIG)
    return Adapter(checkpoint) if has_one else None
