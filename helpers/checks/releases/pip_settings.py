"""The user's pip settings that apply to releases: where packages come from, and which are allowed.

pip is run with these and no others. A list of what to leave out would miss each option that a new
pip adds, and many of them change what pip prints or where it installs.
"""

import configparser
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from helpers.runtime.errors import InputError
from helpers.runtime.process import Ended, run_captured

SOURCES = ("index-url", "extra-index-url", "find-links", "no-index")
CONNECTION = (
    *("cert", "client-cert", "trusted-host", "proxy", "no-proxy-env", "keyring-provider"),
    *("timeout", "retries", "resume-retries", "cache-dir", "no-cache-dir", "refresh-package"),
    *("use-feature", "use-deprecated"),
)
# These can forbid a release. They do not apply to the listing, so that it is skipped, not unseen.
RESTRICTIONS = ("constraint", "only-binary", "no-binary", "uploaded-prior-to", "require-hashes")
BUILDING = (
    *("prefer-binary", "ignore-requires-python", "build-constraint", "no-build-isolation"),
    *("config-settings", "use-pep517", "check-build-dependencies"),
)
ALIASES = {"pypi-url": "index-url", "default-timeout": "timeout"}
CUMULATIVE = ("only-binary", "no-binary")  # a later value adds to these, and replaces any other
PRECEDENCE = ("global", "user", "site", "env")  # of configuration files; a later one wins
FIXED = {
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_INPUT": "1",
    "PIP_NO_COLOR": "1",
    "PIP_PROGRESS_BAR": "off",
    "PYTHONIOENCODING": "utf-8",
}
FORCING_COLOR = ("FORCE_COLOR", "TTY_COMPATIBLE")

Settings = Mapping[str, str]


def user_settings() -> dict[str, str]:
    """Return the settings that apply, by their options' names, as `pip install` would see them."""
    files = configparser.RawConfigParser()
    files.optionxform = _option  # type: ignore[method-assign, assignment]
    try:
        files.read(_configuration_files())
    except (configparser.Error, UnicodeDecodeError) as error:
        raise InputError(f"pip's configuration cannot be read: {error}") from None
    items = [item for name in ("global", "install") if name in files for item in files.items(name)]
    items += [(_option(name[4:]), x) for name, x in os.environ.items() if name.startswith("PIP_")]
    settings: dict[str, str] = {}
    for name, value in items:
        if value and name in CUMULATIVE and name in settings:
            settings[name] = f"{settings.pop(name)},{value}"
        elif value:
            settings[ALIASES.get(name, name)] = value
    if "use-deprecated" in settings:  # of which the old resolver would change what is installed
        settings["use-deprecated"] = settings["use-deprecated"].replace("legacy-resolver", "")
    return only(settings, (*SOURCES, *CONNECTION, *RESTRICTIONS, *BUILDING))


def only(settings: Settings, names: Collection[str]) -> dict[str, str]:
    return {name: value for name, value in settings.items() if name in names}


def run_pip(settings: Settings, *arguments: str) -> Ended:
    """Run pip with these settings alone. They travel as variables, as they may hold a password."""
    variables = {f"PIP_{name.upper().replace('-', '_')}": x for name, x in settings.items()}
    return _run(arguments, variables | {"PIP_CONFIG_FILE": os.devnull})


def _run(arguments: Iterable[str], variables: Mapping[str, str]) -> Ended:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("PIP_") and name not in FORCING_COLOR
    }
    command = [sys.executable, "-P", "-m", "pip", *arguments]
    done = run_captured(command, {**inherited, **FIXED, **variables})
    if done.stderr.endswith("No module named pip\n"):
        raise InputError("this environment has no pip; add it with `python -m ensurepip`")
    return done


def _option(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")


def _configuration_files() -> list[str]:
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    homes = tuple(map(os.environ.get, ("HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS")))
    return _files_that_pip_reads(chosen, homes)


@cache
def _files_that_pip_reads(chosen: str | None, _homes: tuple[str | None, ...]) -> list[str]:
    """Ask pip, since the places differ by platform. The files may set options for this call too."""
    off = ("QUIET", "VERBOSE", "DEBUG", "ISOLATED", "USER", "GLOBAL", "SITE", "REQUIRE_VIRTUALENV")
    variables = {f"PIP_{name}": "0" for name in off}
    if chosen:
        variables["PIP_CONFIG_FILE"] = chosen
    done = _run(("--python=", "config", "debug", "--python=", "--log="), variables)
    kinds = dict(re.findall(r"^(\w+):\n((?: .*\n|\n)*)", done.stdout, re.MULTILINE))
    if done.status or "global" not in kinds:
        cause = " ".join((done.stderr or done.stdout).split())[-300:]
        raise InputError(f"pip's configuration cannot be read: {cause}")
    listed = "".join(kinds.get(kind, "") for kind in PRECEDENCE)
    return re.findall(r"^  (\S.*), exists: (?:True|False)$", listed, re.MULTILINE)
