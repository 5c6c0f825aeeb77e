"""Noting which functions run must not change what they do."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import inspect, torch
from helpers.numerics.comparison import compare
from helpers.systems.deepseek_v4.fp8 import quantise
from helpers.systems.eagle3 import dense_oracle

assert compare.__doc__.startswith("Measure") and "casebook_note" not in inspect.getsource(compare)
graphs = []
keep = lambda graph, _: graphs.append(graph) or graph
compiled = torch.compile(dense_oracle.mask, backend=keep, fullgraph=True)
assert all(compiled(4, 1).equal(dense_oracle.mask(4, 1)) for _ in range(1000))
assert len(graphs) == 1 and "note" not in graphs[0].code
"""


def test_a_function_is_noted_once_and_still_compiles_to_one_graph(tmp_path):
    env = os.environ | {"CASEBOOK_RUN": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", SCRIPT], env=env, cwd=Path(__file__).parents[1], check=True
    )
    noted = (tmp_path / "usage").read_text().split()
    assert [name for name in noted if "<module>" not in name] == [
        "helpers.systems.eagle3.dense_oracle:mask"
    ]
