"""The host memory that loading a Megatron checkpoint to the CPU takes, against the file's size."""

import tempfile
from pathlib import Path

from helpers.performance.memory import host_peak_of
from helpers.systems.mamba2.library import import_mamba
from helpers.systems.mamba2.megatron.geometry import Geometry
from helpers.systems.mamba2.megatron.loader import load_megatron
from helpers.systems.mamba2.megatron.pins import sha256_of
from helpers.systems.mamba2.megatron.seeded import seeded_weights, write_checkpoint

import_mamba("cpu")
geometry = Geometry(layers=3, vocab_size=32000)
with tempfile.TemporaryDirectory() as folder:
    (file,) = write_checkpoint(Path(folder), seeded_weights(geometry), geometry)
    options = {"sha256": sha256_of(file), "geometry": geometry, "device": "cpu"}
    _, peak = host_peak_of(lambda: load_megatron(file, **options))
    print(
        f"{file.stat().st_size / 2**30:.2f} GiB file, peak {peak / file.stat().st_size:.2f}x that"
    )
