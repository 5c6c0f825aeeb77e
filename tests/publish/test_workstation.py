"""Installing the kernels. There is no CUDA compiler here, so small packages stand in for them."""

import io
import os
import re
import site
import subprocess
import tarfile
import venv
from pathlib import Path

import psutil
import pytest
import yaml

from helpers.cli import main, parser
from helpers.publish.project import Project
from helpers.publish.records.runs import Run
from helpers.publish.setup import kernels, packages, recipes
from helpers.publish.setup.kernels import Build, compile_wheels
from helpers.publish.setup.packages import SOURCE_RELEASES, download_sources, find_sources, unpack
from helpers.runtime.errors import Failure, InputError

ROOT = Path(__file__).parents[2]
PROJECT = Project(ROOT, ROOT / "_build")
ENVIRONMENT = (ROOT / "environment.yml").read_text()

SETUP = """import os, setuptools
skip = os.environ.get("MAMBA_SKIP_CUDA_BUILD") == "TRUE"
setuptools.setup(name={name!r}, version={version!r}, py_modules=[] if skip else [{extension!r}])
"""


def release(folder, name, extension, more=None):
    """A source release that leaves its extension out on request, as the real ones do."""
    stem = f"{name.replace('-', '_')}-99.0"
    files = {"setup.py": SETUP.format(name=name, version="99.0", extension=extension)}
    with tarfile.open(folder / f"{stem}.tar.gz", "w:gz") as archive:
        for path, text in (files | {f"{extension}.py": ""} | (more or {})).items():
            member = tarfile.TarInfo(f"{stem}/{path}")
            member.size, member.mtime = len(text), 1e9
            archive.addfile(member, io.BytesIO(text.encode()))
    return folder / f"{stem}.tar.gz"


def test_a_full_build_replaces_the_package_that_has_no_extension(tmp_path):
    fused = SETUP.format(name="fused_dense_lib", version="0.0.0", extension="fused_dense_lib")
    inner = {"csrc/fused_dense_lib/setup.py": fused, "csrc/fused_dense_lib/fused_dense_lib.py": ""}
    release(tmp_path, "mamba-ssm", "selective_scan_cuda")
    release(tmp_path, "causal-conv1d", "causal_conv1d_cuda")
    release(tmp_path, "flash-attn", "flash_attn_2_cuda", inner)
    venv.create(tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join([str(ROOT), *site.getsitepackages()]))
    (packages / "torch.py").touch()  # the real one is slow to import
    script = """
from pathlib import Path
from helpers.runtime import machine
from helpers.publish.setup.kernels import install_full
from helpers.publish.setup.packages import SOURCE_RELEASES, find_sources
from helpers.publish.setup.packages import has_full_build, pip_install
pins = dict.fromkeys(SOURCE_RELEASES, "99.0")
files = find_sources(pins, Path("."))
pip_install(files["mamba-ssm"])
assert not has_full_build("mamba-ssm", "99.0", "selective_scan_cuda")
for _ in range(2):
    install_full(pins | {"specforge": machine.version("specforge")}, files, Path("w"), {})
"""
    env = os.environ | {"MAMBA_SKIP_CUDA_BUILD": "TRUE", "PIP_CACHE_DIR": str(tmp_path / "cache")}
    python = tmp_path / "env/bin/python"
    done = subprocess.run(
        [python, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.count("in full") == done.stdout.count("keeping the full build") == 4
    assert (packages / "selective_scan_cuda.py").exists() and not (tmp_path / "cache").exists()


@pytest.mark.parametrize("offline", [True, False])
def test_a_full_build_from_a_folder_asks_no_site_for_a_wheel(offline, monkeypatch):
    given = []
    monkeypatch.setattr(kernels, "check_compilers", lambda: None)
    for fetch in ("find_sources", "download_sources"):
        monkeypatch.setattr(packages, fetch, lambda pins, folder: {"name": folder})
    monkeypatch.setattr(kernels, "install_full", lambda *arguments: given.append(arguments[-1]))
    assert main(["kernels", "--full", *(["--sources", "here"] if offline else [])]) == 0
    assert (given[0].get("MAMBA_FORCE_BUILD") == "TRUE") is offline


# It makes one object file for each source, and stalls or fails at one with that name.
PRETEND_COMPILER = """import json, os, pathlib, subprocess, sys, time, setuptools
recipe = json.loads(pathlib.Path("recipe.json").read_text())
pathlib.Path("build").mkdir(exist_ok=True)
for n, source in enumerate(recipe["sources"] if "bdist_wheel" in sys.argv else [], 1):
    if source == "bad.cu":
        sys.exit("bad.cu(3): error: no such type")
    if source == "slow.cu":
        subprocess.run(["sleep", "987"])
    pathlib.Path("build", f"{source}.o").write_text(os.environ["TORCH_CUDA_ARCH_LIST"])
    print(f"[{n}/{len(recipe['sources'])}] nvcc {source}", flush=True)
    time.sleep(1)
setuptools.setup(name=recipe["name"], version=recipe["version"], py_modules=[])
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    (tmp_path / "setup.py").write_text(PRETEND_COMPILER)
    monkeypatch.setattr(kernels, "SETUP", tmp_path / "setup.py")

    def make(name, *files):
        (tmp_path / name).mkdir(exist_ok=True)
        recipe = recipes.Recipe(name, tmp_path / name, "x", list(files), [], [], [], "// none")
        return Build(recipe, "1.0")

    return make


def test_a_quick_build_is_named_as_one_and_leaves_its_files_for_the_next(build, capsys):
    first = build("good", "a.cu")
    (wheel,) = compile_wheels([first], "8.6", jobs=1)
    assert wheel.name.startswith("good-1.0+quick-")
    assert re.search(r"good 1/2 files.*good done", capsys.readouterr().out, re.DOTALL)
    made = (first.root / "left_out.cpp").stat().st_mtime_ns
    build("good", "a.cu")
    assert (first.root / "left_out.cpp").stat().st_mtime_ns == made
    assert (first.root / "build/a.cu.o").read_text() == "8.6"


def test_a_failed_build_names_its_error_and_stops_the_others(build):
    both = [build("slow", "slow.cu"), build("bad", "a.cu", "bad.cu")]
    with pytest.raises(Failure, match=r"(?s)bad did not compile.*no such type.*build\.log"):
        compile_wheels(both, "9.0", jobs=16)
    assert (both[1].root / "build/a.cu.o").exists()
    compilers = [
        process
        for process in psutil.process_iter(["cmdline", "cwd"])
        if process.info == {"cmdline": ["sleep", "987"], "cwd": str(both[0].root)}
    ]
    assert psutil.wait_procs(compilers, timeout=30)[1] == []  # a kill takes a moment to arrive


def test_sources_that_are_missing_or_cut_short_are_named(tmp_path):
    whole = release(tmp_path, "flash-attn", "x", {"big": os.urandom(9999).hex()})
    with pytest.raises(InputError, match=r"lacks mamba-ssm 99\.0;"):
        find_sources({"flash-attn": "99.0", "mamba-ssm": "99.0"}, tmp_path)
    whole.write_bytes(whole.read_bytes()[:5000])
    with pytest.raises(InputError, match="not a whole source release"):
        unpack(whole, tmp_path / "work")
    assert list((tmp_path / "work").iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "hopper"], "such as 8.6"),
        (["--jobs", "0"], "1 or more"),
        (["--full", "--arch", "9.0"], "for the quick build"),
        (["--sources", "no such folder"], "no such folder lacks causal-conv1d"),
        ([], "a CUDA build of torch"),
    ],
)
def test_a_build_that_cannot_work_is_refused_at_once(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr("torch.version.cuda", None)
    assert main(["kernels", *arguments]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "arch"), [("8.6", "8.6"), ("89", "8.9"), ("sm_120", "12.0"), ("10.0", "10.0")]
)
def test_a_card_can_be_named_in_the_usual_ways(text, arch):
    assert parser().parse_args(["kernels", "--arch", text]).arch == arch


@pytest.mark.site
def test_the_recipes_account_for_every_kernel_of_the_real_releases(tmp_path):
    pins = PROJECT.pins("kernels.lock")
    files = download_sources({n: pins[n] for n in ("flash-attn", "causal-conv1d")}, tmp_path)
    flash, conv = (unpack(file, tmp_path) for file in files.values())
    made = recipes.flash_attn(flash), recipes.fused_dense_lib(flash), recipes.causal_conv1d(conv)
    assert all((r.root / path).exists() for r in made for path in r.sources + r.includes)
    kernels = len(list(flash.glob("csrc/flash_attn/src/*.cu")))
    assert made[0].left_out.count("TORCH_CHECK") == kernels - len(recipes.FLASH_KERNELS)
    backward = (conv / "csrc/causal_conv1d_bwd.cu").read_text()
    assert made[2].left_out.count("TORCH_CHECK") == backward.count("\ntemplate void ")


def test_the_environment_is_locked_and_agrees_with_the_locks():
    wanted = yaml.safe_load(ENVIRONMENT)["dependencies"]
    assert all(re.fullmatch(r"[\w-]+=[\w.=]+", one) for one in wanted if isinstance(one, str))
    locked = PROJECT.pins("workstation.lock") | PROJECT.pins("kernels.lock")
    shown = dict(re.findall(r"(\S+)==(\S+)", ENVIRONMENT))
    assert shown.items() <= locked.items() and shown.keys() >= {"torchvision", "flash-attn"}


@pytest.mark.parametrize("path", sorted(PROJECT.records.glob("*.ipynb")), ids=lambda p: p.stem)
def test_the_environment_is_the_records(path):
    used = Run.read(path).facts.environment
    if used.card:
        locked = PROJECT.pins("workstation.lock") | PROJECT.pins("kernels.lock")
        for name in used.packages.keys() & {
            "torch",
            "triton",
            "transformers",
            *SOURCE_RELEASES,
        }:
            assert used.packages[name].partition("+")[0] == locked[name]
        assert f"python={used.python.rpartition('.')[0]}." in ENVIRONMENT
        assert f"cuda-version={used.cuda}\n" in ENVIRONMENT
