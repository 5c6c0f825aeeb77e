"""Tiny wheels in a local folder, which is the only place where pip may look."""

import os
import sys
from types import SimpleNamespace
from zipfile import ZipFile

import pytest

from helpers.cli import main
from helpers.isolated import run_to_end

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


def write_wheel(folder, name, version, source, requires=()):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{module}/__init__.py": f"{source}\n{SCRIPT}",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {one}\n" for one in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-check = {module}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with ZipFile(folder / f"{module}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """The wheels, and one cache for all tests, since each call of pip takes about a second."""
    wheels = tmp_path_factory.mktemp("my wheels")
    for version, (source, requires) in TOY.items():
        write_wheel(wheels, "toy", version, source, requires)
    write_wheel(wheels, "toy-dep", "1.0", "OLD = True")
    write_wheel(wheels, "toy-dep", "2.0", "OLD = False")
    cache = tmp_path_factory.mktemp("my cache")
    return SimpleNamespace(wheels=wheels, cache=cache, write_wheel=write_wheel, answers={})


@pytest.fixture(autouse=True)
def local_pip(shelf, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", shelf.wheels.as_uri())
    monkeypatch.setenv("CASEBOOK_RELEASES", str(shelf.cache))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def casebook(capsys, shelf, monkeypatch):
    """casebook("toy 1.0 2.0", *command) runs `casebook bisect`. `code` is for `python -c`."""

    def ask_once(command, variables):
        """The real pip answers each question once. One that succeeds in writing is not kept."""
        key = command[4], command[-1], variables["PIP_FIND_LINKS"]
        answer = shelf.answers.get(key) or run_to_end(command, variables)
        if answer.status or command[4] != "install":
            shelf.answers[key] = answer
        return answer

    monkeypatch.setattr("helpers.checks.releases.asking_pip.run_to_end", ask_once)

    def run(words, *command, code=None):
        command = [sys.executable, "-c", code] if code else command
        status = main(["bisect", *words.split(), *(["--", *command] if command else [])])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
