"""The time and peak memory of `casebook audit` on 100,000 tensors of NVFP4 experts."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from helpers.checkpoints.fp4 import encode

weight = encode(torch.randn(64, 512))
parts = {"weight": weight.codes, "weight_scale": weight.scales}
parts |= dict.fromkeys(["weight_scale_2", "input_scale"], weight.global_scale)

with tempfile.TemporaryDirectory() as scratch:
    folder, places = Path(scratch), {}
    for layer in range(50):
        shard = f"{layer}.safetensors"
        names = [f"model.layers.{layer}.mlp.experts.{e}.w{w}" for e in range(167) for w in "123"]
        tensors = {f"{name}.{part}": t.clone() for name in names for part, t in parts.items()}
        save_file(tensors, folder / shard)
        places |= dict.fromkeys(tensors, shard)
    excluded = [f"model.layers.{layer}.self_attn*" for layer in range(50)]
    settings = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": excluded}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "helpers", "audit", folder], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{len(places):,} tensors: {time.perf_counter() - began:.1f} s, {peak:.0f} MiB")
