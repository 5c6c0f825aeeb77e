"""What the command line, and a run's kernel, must not spend their time importing."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("module", "barred"),
    [
        ("helpers.cli", {"torch", "nbformat", "helpers.publish"}),
        ("helpers.publish.commands", {"torch", "matplotlib", "papermill", "jupyter_client"}),
        ("helpers.publish.run.kernel_hooks", {"torch", "nbformat", "helpers.publish.project"}),
    ],
)
def test_an_entry_point_stays_light(module, barred):
    code = f"import sys; sys.modules['rfc3987_syntax'] = None; import {module}; print(*sys.modules)"
    root = Path(__file__).parents[2]
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert barred.isdisjoint(loaded.split())
