"""Write random weights in the layout of NVIDIA's download, to test on. They are not trained."""

import argparse
import enum
import math
import random
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from helpers.systems.mamba2.megatron.geometry import Geometry

ENUMS = "megatron.core.enums"
ModelType = enum.Enum("ModelType", "encoder_or_decoder encoder_and_decoder", module=ENUMS)


def seeded_weights(geometry: Geometry, device: str = "cpu") -> dict[str, Tensor]:
    """Return random BF16 weights of ordinary magnitudes, under mamba-ssm's names."""

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        # A GPU draws in float32 and rounds as it stores, which spares 4 GiB at the 8B model's size.
        direct = len(shape) == 2 and device != "cpu"
        values = torch.empty(shape, device=device, dtype=torch.bfloat16 if direct else None)
        if name.endswith("A_log"):
            return values.uniform_(1, 16).log()
        if name.endswith("dt_bias"):
            return values.uniform_(math.log(0.001), math.log(0.1))
        if name.endswith(("norm.weight", "norm_f.weight", ".D")):
            return values.normal_(1, 0.2)
        return values.normal_(0, shape[-1] ** -0.5)

    return {name: draw(name, shape).bfloat16() for name, shape in geometry.shapes().items()}


def megatron_name(name: str) -> str:
    """Return Megatron's name for one of mamba-ssm's."""
    ends = {"backbone.embedding": "embedding.word_embeddings", "lm_head": "output_layer"}
    module, _, last = name.rpartition(".")
    module = (ends | {"backbone.norm_f": "decoder.final_norm"}).get(module, module)
    return f"{module.replace('backbone.', 'decoder.')}.{last}"


def write_checkpoint(
    folder: Path, weights: dict[str, Tensor], geometry: Geometry, ranks: int = 1
) -> list[Path]:
    """Write one file for each tensor-parallel rank, with what Megatron pickles besides."""

    def share(name: str, rank: int) -> Tensor:
        axis, sections = geometry.sections(name)
        if ranks == 1 or not sections:
            return weights[name]
        return torch.cat(
            [s.chunk(ranks, axis)[rank] for s in weights[name].split(sections, axis)], axis
        )

    files = [
        folder / "release" / f"mp_rank_{rank:02}" / "model_optim_rng.pt" for rank in range(ranks)
    ]
    for rank, file in enumerate(files):
        file.parent.mkdir(parents=True)
        arguments = {"model_type": ModelType(1), "params_dtype": torch.bfloat16}
        generators = {"random_rng_state": random.getstate(), "np_rng_state": np.random.get_state()}
        content = {
            "args": argparse.Namespace(num_layers=geometry.layers, **arguments),
            "checkpoint_version": 3.0,
            "iteration": 0,
            "model": {megatron_name(name): share(name, rank) for name in weights},
            "rng_state": [generators | {"torch_rng_state": torch.get_rng_state()}],
        }
        _save_as_megatron(content, file)
    return files


def _save_as_megatron(content: Any, file: Path) -> None:
    """Save with stand-ins for Megatron's modules, since pickle looks a class up by its name."""
    names = ["megatron", "megatron.core", ENUMS]
    real = {name: sys.modules[name] for name in names if name in sys.modules}
    sys.modules.update({name: ModuleType(name) for name in names})
    vars(sys.modules[ENUMS])["ModelType"] = ModelType
    try:
        torch.save(content, file)
    finally:
        for name in names:
            del sys.modules[name]
        sys.modules.update(real)
