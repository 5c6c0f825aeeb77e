"""Tiny wheels in a local folder, which is the only place where pip may look."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from base64 import urlsafe_b64encode
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import pytest

from helpers.checks.releases import pip_client
from helpers.cli import main
from helpers.runtime.process import Ended

RIGHT, WRONG = "def add(a, b): return a + b\n", "def add(a, b): return a - b\n"
SCRIPT = "def main(): return add(2, 1) != 3\n"
TOY = {  # version: its source, and what it requires
    "1.0": ("import toy_dep\nassert toy_dep.OLD\n" + RIGHT, ["toy-dep<2", "packaging"]),
    "1.1": (RIGHT, []),
    "1.2rc1": (WRONG, []),
    "1.2": (WRONG, []),
    "1.9": (WRONG, ["toy-dep==99"]),  # cannot be installed
    "1.10": ("raise RuntimeError('broken release')", []),
    "2.0": ("def add(a, b): return a * b\n", []),
    "2.1": ("try: from psutil import gone\nexcept ModuleNotFoundError: pass\n" + RIGHT, []),
}


def record_row(file):
    path, text = file
    digest = urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
    return f"{path},sha256={digest},{len(text)}\n"


def write_wheel(folder, name, version, source, requires=(), *, spelled=None, tag="py3-none-any"):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {spelled or version}\n"
    files = {
        f"{module}/__init__.py": f"{source}\n{SCRIPT}",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {one}\n" for one in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-check = {module}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(map(record_row, files.items())) + f"{info}/RECORD,,\n"
    folder.mkdir(parents=True, exist_ok=True)
    with ZipFile(folder / f"{module}-{version}-{tag}.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """The wheels, and one cache for all tests, so that each release is installed once."""
    wheels = tmp_path_factory.mktemp("my wheels")
    for version, (source, requires) in TOY.items():
        write_wheel(wheels, "toy", version, source, requires)
    write_wheel(wheels, "toy-dep", "1.0", "OLD = True")
    write_wheel(wheels, "toy-dep", "2.0", "OLD = False")
    cache = tmp_path_factory.mktemp("my cache")
    return SimpleNamespace(wheels=wheels, cache=cache, write_wheel=write_wheel)


@pytest.fixture(scope="session")
def forked_pip(tmp_path_factory):
    """Stands in for `run_captured`. The real pip answers, without its half second of imports."""
    script = Path(__file__).with_name("pip_server.py")
    command = [sys.executable, "-P", script, tmp_path_factory.mktemp("site-packages")]
    one_at_a_time = threading.Lock()

    def run(command, variables):
        with one_at_a_time:
            print(json.dumps([command[4:], variables, os.getcwd()]), file=server.stdin, flush=True)
            return Ended(*json.loads(server.stdout.readline()))

    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server:
        yield run


@pytest.fixture(autouse=True)
def local_pip(shelf, forked_pip, tmp_path, monkeypatch):
    monkeypatch.setattr(pip_client, "run_captured", forked_pip)
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", shelf.wheels.as_uri())
    monkeypatch.setenv("CASEBOOK_RELEASES", str(shelf.cache))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CASEBOOK_RELEASES", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def casebook(capsys):
    """casebook("toy 1.0 2.0", *command) runs `casebook bisect`. `code` is for `python -c`."""

    def run(words, *command, code=None):
        command = [sys.executable, "-c", code] if code else command
        status = main(["bisect", *words.split(), *(["--", *command] if command else [])])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
