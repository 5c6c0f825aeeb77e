"""The two ways to install the kernel packages: the quick build and the full one."""

from collections.abc import Mapping
from pathlib import Path

from helpers.publish.workstation import pip, quick, recipes, sources
from helpers.runtime import machine
from helpers.runtime.errors import Failure

EXTENSIONS = machine.EXTENSIONS | {"mamba-ssm": "selective_scan_cuda"}
FUSED = "fused-dense-lib"  # a part of flash-attn's source, whose own build gives it no version
OLDEST_CARD = 8.0


def install_quick(
    pins: Mapping[str, str], files: Mapping[str, Path], work: Path, arch: str, jobs: int
) -> None:
    """Compile what the chapters use, for one card. A full build that is installed is kept."""
    conv, flash = (sources.unpack(files[name], work) for name in ("causal-conv1d", "flash-attn"))
    for name in ("mamba-ssm", "specforge"):  # the chapters use only their Python and Triton
        _install_plain(name, pins, files)
    if float(arch) < OLDEST_CARD:
        print(f"nothing to compile: the kernels need compute capability {OLDEST_CARD}, not {arch}")
        return
    wanted = [
        (recipes.causal_conv1d(conv), pins["causal-conv1d"]),
        (recipes.fused_dense_lib(flash), pins["flash-attn"]),
        (recipes.flash_attn(flash), pins["flash-attn"]),
    ]
    if builds := [quick.Build(*one) for one in wanted if not _is_full(one[0].name, pins)]:
        print(f"compiling for compute capability {arch}, {jobs} at a time", flush=True)
        pip.install(*quick.compile_wheels(builds, arch, jobs))
        for build in builds:
            _check_loads(build.name)


def install_full(
    pins: Mapping[str, str], files: Mapping[str, Path], work: Path, settings: Mapping[str, str]
) -> None:
    """Each package's own build, which has every kernel."""
    _install_plain("specforge", pins, files)
    fused = sources.unpack(files["flash-attn"], work) / "csrc" / "fused_dense_lib"
    for name, source in ({n: files[n] for n in sources.SOURCE_RELEASES} | {FUSED: fused}).items():
        if not _is_full(name, pins):
            print(f"building {name} in full", flush=True)
            pip.install(source, settings=pip.WITH_CUDA | dict(settings), loud=True)
            _check_loads(name)


def _check_loads(name: str) -> None:
    if error := pip.load_error(EXTENSIONS[name]):
        raise Failure(f"{name} was built and installed, but does not load: {error}")


def _install_plain(name: str, pins: Mapping[str, str], files: Mapping[str, Path]) -> None:
    if machine.version(name) != pins[name]:
        print(f"installing {name} {pins[name]}", flush=True)
        pip.install(files[name])


def _is_full(name: str, pins: Mapping[str, str]) -> bool:
    if full := pip.has_full_build(name, pins.get(name, "0.0.0"), EXTENSIONS[name]):
        print(f"keeping the full build of {name}", flush=True)
    return full
