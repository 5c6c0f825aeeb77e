"""The `casebook` command. Exit status: 0 fine, 1 a finding or a failed run, 2 bad input."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from helpers.runtime.errors import Failure, InputError
from helpers.runtime.text import one_line

TENSORS = "checkpoints.tensor_commands"
MODELS = "checks.models.consistency"


class Parser(argparse.ArgumentParser):
    """A parser that reports a bad argument in one line, like any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def seconds(text: str) -> float:
    if not 0 < float(text) < 1e9:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text}")
    return float(text)


def relative_error(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be a finite number, 0 or more, not {text}")
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def capability(text: str) -> str:
    """Parse a compute capability, which may be written as 8.6, 86 or sm_86."""
    if not (parts := re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])", text)):
        raise argparse.ArgumentTypeError(f"must be a compute capability such as 8.6, not {text}")
    return f"{parts[1]}.{parts[2]}"


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"is not a regular expression: {error}") from None


def parser() -> Parser:
    top = Parser(prog="casebook", description="Run, record and build the Kernel Casebook.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, home: str = "publish.commands") -> argparse.ArgumentParser:
        new = commands.add_parser(name, help=summary, description=summary)
        new.set_defaults(home=home)
        return new

    run = command("run", "execute notebooks, and compare their claims with the records")
    run.add_argument("cases", nargs="*", metavar="CASE", help="default: all of them")
    run.add_argument(
        "-p",
        dest="parameters",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a notebook parameter; may be repeated",
    )
    run.add_argument("--out", type=Path, metavar="DIR", help="default: _build/runs")
    run.add_argument("--timeout", type=seconds, default=1800, help="for each case; default: 1800")
    run.add_argument(
        "--strict", action="store_true", help="fail a claim not reproduced on a pinned version"
    )

    run.add_argument(
        "--jobs", type=count, default=1, metavar="N", help="cases at a time; default: 1"
    )
    checks = run.add_mutually_exclusive_group()
    checks.add_argument(
        "--changed", action="store_true", help="skip a case whose last run is current"
    )
    checks.add_argument(
        "--rerun", action="store_true", help="check that each cell can be run again"
    )

    record = command("record", "adopt the runs in a folder as the records")
    record.add_argument("folder", type=Path, metavar="DIR")

    build = command("build", "build the site")
    build.add_argument("--out", type=Path, metavar="DIR", help="default: _build/html")
    build.add_argument("--fresh", action="store_true", help="show this machine's runs")

    status = command("status", "say whether each record is current")
    status.add_argument("--json", action="store_true", help="print every claim, as JSON")

    report = command("report", "list, in Markdown, the claims that did not hold in some runs")
    report.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="default: _build/runs")

    new = command("new", "start an investigation that runs at once and appears in the book")
    new.add_argument("name", metavar="NAME", help="lower-case words joined by hyphens")
    new.add_argument("--gpu", action="store_true", help="it will need a GPU")

    command("doctor", "say what this machine can run, and how to install the rest")

    kernels = command("kernels", "compile and install the CUDA packages that the chapters use")
    kernels.add_argument("--full", action="store_true", help="every kernel; this can take hours")
    origin = kernels.add_mutually_exclusive_group()
    origin.add_argument("--download", type=Path, metavar="DIR", help="only fetch the sources")
    origin.add_argument("--sources", type=Path, metavar="DIR", help="build offline, from those")
    kernels.add_argument("--arch", type=capability, help="such as 8.6; default: this GPU's")
    kernels.add_argument(
        "--jobs",
        type=count,
        default=os.environ.get("MAX_JOBS") or None,
        help="compilers at a time; default: MAX_JOBS, or what cores and memory allow",
    )

    check = command("check", "compare a causal language model's inference paths", MODELS)
    check.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    check.add_argument(
        "--tiny",
        action="store_true",
        help="shrink it, and seed its weights; MODEL may then be an architecture, such as gemma2",
    )
    check.add_argument("--paths", metavar="A,B", help="the paths to try; default: all of them")
    check.add_argument("--attention", metavar="A,B", help="implementations to compare with eager")
    check.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="to run in; default: float32"
    )
    check.add_argument("--device", help="such as cuda; default: cpu")
    check.add_argument("--longest", type=count, metavar="N", help="the most tokens in a sequence")
    check.add_argument("--seed", type=int, default=0, help="for the tokens and tiny weights")
    check.add_argument(
        "--script", type=Path, metavar="FILE", help="save the first finding's script"
    )
    check.add_argument("--json", action="store_true", help="print every finding, as JSON")

    audit = command("audit", "say what a checkpoint holds, and what is wrong", TENSORS)
    audit.add_argument("folder", type=Path, metavar="DIR")
    audit.add_argument("--json", action="store_true", help="print every module and finding")

    compare = command("compare", "compare two dumps of tensors, key by key", TENSORS)
    compare.add_argument("a", type=Path, metavar="A", help="a safetensors, .npy, .npz or .pt file")
    compare.add_argument("b", type=Path, metavar="B", help="the same, with the expected values")
    compare.add_argument(
        "--tolerance",
        type=relative_error,
        help="the rel_l2 to allow; default: values must be equal",
    )
    compare.add_argument("--json", action="store_true", help="print every number, as JSON")

    summary = "find the release of a package at which a command's result changes"
    _bisect_arguments(command("bisect", summary, "checks.releases.bisect_command"))
    return top


def _bisect_arguments(bisect: argparse.ArgumentParser) -> None:
    bisect.usage = "%(prog)s PACKAGE GOOD BAD [options] -- COMMAND ..."
    bisect.epilog = "The result is how COMMAND ends. If it exits with 125, the release is skipped."
    bisect.add_argument("package", metavar="PACKAGE", help="its name, as pip knows it")
    bisect.add_argument("good", metavar="GOOD", help="a release with the result that you expect")
    bisect.add_argument("bad", metavar="BAD", help="an older or newer one, with another result")
    result = bisect.add_mutually_exclusive_group()
    result.add_argument("--output", action="store_true", help="compare standard output too")
    result.add_argument(
        "--match", type=pattern, metavar="REGEX", help="compare what this matches in the output too"
    )
    bisect.add_argument("--all", action="store_true", help="go on to each further change")
    bisect.add_argument("--pre", action="store_true", help="try pre-releases too")
    bisect.add_argument(
        "--repeat", type=count, default=1, metavar="N", help="runs that must agree; default: 1"
    )
    bisect.add_argument(
        "--timeout", type=seconds, metavar="SECONDS", help="for each run; a time-out is a result"
    )
    bisect.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="MODULE",
        help="make an installed module look absent; may be repeated",
    )
    bisect.add_argument("--json", action="store_true", help="print every trial, as JSON")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse the arguments. A command to bisect is cut off first, as argparse would drop a `--`."""
    ours, to_run = list(arguments), []
    if ours[:1] == ["bisect"] and "--" in ours:
        cut = ours.index("--")
        ours, to_run = ours[:cut], ours[cut + 1 :]
    elif ours[:1] == ["bisect"] and parser().parse_known_args(ours)[1]:
        raise InputError("put `--` before the command, as in `-- python check.py`")
    return parser().parse_args(ours, argparse.Namespace(to_run=to_run))


def main(arguments: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that clean-up code runs
    # nbformat's validator would import this optional package, which takes seconds to build a
    # grammar that no notebook's schema uses. None makes it seem absent.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        commands = import_module(f"helpers.{options.home}")
        return int(getattr(commands, options.command)(options))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except InputError as error:
        return _stop(one_line(error), 2)
    except OSError as error:
        return _stop(f"{error.filename}: {error.strerror}" if error.filename else str(error), 2)
    except Failure as error:
        return _stop(str(error), 1)
    except KeyboardInterrupt:
        return _stop("interrupted", 1)


def _stop(message: str, status: int) -> int:
    print(f"casebook: {message}", file=sys.stderr)
    return status
