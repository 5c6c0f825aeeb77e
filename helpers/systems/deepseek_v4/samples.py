"""DeepSeek-V4 checkpoints to experiment on. None of their weights is trained."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from helpers.checkpoints.fp4 import encode

# A tiny model as ModelOpt 0.49 exported it. tests/checkpoints/write_fixtures.py makes it.
MODELOPT_EXPORT = Path(__file__).parent / "exports" / "deepseek-v4-nvfp4"

# V4-Pro's attention, with one layer of each kind: heavily compressed, sparse and sliding.
V4_PRO = {
    "model_type": "deepseek_v4",
    **{"hidden_size": 7168, "num_attention_heads": 128, "head_dim": 512, "qk_rope_head_dim": 64},
    **{"q_lora_rank": 1536, "o_groups": 16, "o_lora_rank": 1024},
    **{"num_hidden_layers": 3, "compress_ratios": [128, 4, 0]},
    **{"rope_theta": 10000, "compress_rope_theta": 160000},
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}


def write_full_size(folder: Path, device: str) -> Path:
    """Write random output projections of V4-Pro's shapes, laid out as ModelOpt lays them out."""
    tensors: dict[str, torch.Tensor] = {}
    for layer in range(3):
        name = f"model.layers.{layer}.attn"
        wo_b = encode(torch.randn(7168, 16384, device=device) / 128)
        tensors |= {
            f"{name}.wo_a.weight": (torch.randn(16384, 4096, device=device) / 64).bfloat16(),
            f"{name}.wo_b.weight": wo_b.codes,
            f"{name}.wo_b.weight_scale": wo_b.scales,
            f"{name}.wo_b.weight_scale_2": wo_b.global_scale,
        }
    save_file({name: t.cpu() for name, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(V4_PRO))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    return folder
