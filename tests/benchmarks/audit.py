"""The CPU time and peak memory of `casebook audit` on many small tensors, and on a large one."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from helpers.checkpoints.fp4 import encode


def measure(folder, label):
    command = [sys.executable, "-m", "helpers", "audit", folder]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    print(f"{label}: {usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB")


with tempfile.TemporaryDirectory() as scratch:
    # Written by hand, since a child's peak memory starts from its parent's.
    size = 2**31
    entry = {"dtype": "BF16", "shape": [2**15, 2**15], "data_offsets": [0, size]}
    header = json.dumps({"lm_head.weight": entry}).encode()
    with open(Path(scratch, "model.safetensors"), "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    measure(scratch, "2 GiB of bfloat16")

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
    measure(folder, f"{len(places):,} tensors")
