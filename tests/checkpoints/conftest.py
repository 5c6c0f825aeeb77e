import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).with_name("fixtures")


class Copy:
    """A fixture's folder, to damage."""

    def __init__(self, name, folder):
        self.folder = shutil.copytree(FIXTURES / name, folder)
        self.tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}

    def save(self):
        save_file(self.tensors, self.folder / "model.safetensors")
        return self.folder

    def configure(self, file="config.json", **changes):
        config = json.loads((self.folder / file).read_text())
        config["quantization_config" if file == "config.json" else "quantization"].update(changes)
        (self.folder / file).write_text(json.dumps(config))


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: Copy(name, tmp_path / name)


@pytest.fixture
def written(tmp_path):
    """Write a checkpoint from tensors and a config."""

    def write(tensors, **config):
        save_file(tensors, tmp_path / "model.safetensors")
        if config:
            (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


@pytest.fixture(scope="session")
def expected():
    """What the real tools' own decoders give."""
    return load_file(FIXTURES / "expected.safetensors")


@pytest.fixture(params=sorted(path.name for path in FIXTURES.iterdir() if path.is_dir()))
def real_export(request):
    return FIXTURES / request.param
