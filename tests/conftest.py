import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["TRITON_INTERPRET"] = "1"  # the tests run on the CPU, even where there is a GPU


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def shown(monkeypatch):
    """The outputs that a notebook cell would show, as (data, metadata)."""
    outputs = []

    def display(data, raw, metadata):
        outputs.append((data, metadata))

    monkeypatch.setattr("helpers.chapter.text.display", display)
    return outputs


@pytest.fixture(scope="session")
def mamba():
    """The real mamba-ssm, under Triton's interpreter."""
    from helpers.chapter.mamba import import_mamba

    import_mamba("cpu")
    import mamba_ssm

    return mamba_ssm
