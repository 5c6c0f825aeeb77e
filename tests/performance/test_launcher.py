import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("launch_on_a_pretend_card.py")
FUNCTION = 4  # its place among the driver's arguments, after the grid and the stream


@pytest.fixture(scope="module")
def found():
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(SCRIPT.parents[2])}
    done = subprocess.run([sys.executable, SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_the_driver_gets_what_triton_would_give_it_with_one_lookup_for_each_kind_of_tensor(found):
    assert found["ours"] == found["Triton's"]
    assert [launch[FUNCTION] for launch in found["ours"]] == [1, 2, 3, 4, 1, 1, 2, 3, 4]
    assert found["looked up"] == [0, 1, 2, 3]


def test_a_tensor_descriptor_gets_the_kernel_for_its_dtype_and_block(found):
    assert [launch[FUNCTION] for launch in found["described"]] == [5, 6, 7, 5]
