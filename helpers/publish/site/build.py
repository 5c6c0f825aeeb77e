"""Build the site in a staging folder, and then replace only the files of the last build."""

import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import yaml

from helpers.publish.markdown import write_values
from helpers.publish.project import Project, check_writable, copy_tree, write_notebook, write_whole
from helpers.publish.records.runs import Run
from helpers.publish.records.store import RunFolder, can_be_shown, kind_of, look_up
from helpers.publish.run.kernel import importing
from helpers.publish.run.runner import run_case
from helpers.publish.site import vendor
from helpers.publish.site.contents import entries_of, with_cases
from helpers.publish.site.landing_page import add_cards
from helpers.publish.site.pages import download, page
from helpers.publish.site.presenting import presented
from helpers.publish.site.status_page import Chapter, status_page
from helpers.runtime.errors import Failure, InputError
from helpers.runtime.process import run_captured

MANIFEST, MANIFEST_FORMAT = ".casebook", 1  # it lists the files that the last build wrote
HOSTING = {".git", "CNAME", ".nojekyll"}  # what a folder for a site may hold before its first build


def build_site(project: Project, out: Path, fresh: bool = False) -> None:
    """Write the site to `out`. With `fresh`, pages show this machine's runs, not the records."""
    out = out.resolve()
    if importlib.util.find_spec("jupyter_book") is None:
        raise InputError("jupyter-book is not installed; `casebook doctor` has the command")
    check_destination(out)
    chapters = [_chapter(project, case, fresh) for case in project.cases()]
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder, "book")
        _stage(project, chapters, fresh, stage)
        install(_jupyter_book(stage, project.package), out)


def _chapter(project: Project, case: str, want_fresh: bool) -> Chapter:
    """Gather a case's runs, and run it now if its page needs a fresh run that is not there."""
    record, trouble = look_up(project, case)
    fresh = Run.find(project.runs, case)
    if fresh and fresh.staleness(project, case):
        fresh = None
    if fresh is None and (want_fresh or not can_be_shown(project, case, record, trouble)):
        if lacking := project.lacks(case):
            raise InputError(
                f"{case}: its page needs a run, and that needs {' and '.join(lacking)}"
            )
        fresh = RunFolder(project.runs).add(case, partial(run_case, project, case))
    if fresh and not fresh.passed:
        raise Failure(
            f"{case}: its last run did not pass, so the site was left as it was "
            f"({fresh.facts.problem}); `casebook run {case}` runs it again"
        )
    return Chapter(case, record, trouble, fresh)


def _shown(project: Project, chapter: Chapter, want_fresh: bool) -> Run:
    """Return the run that a chapter's page shows."""
    case, record, trouble, fresh = chapter
    if record and not want_fresh and can_be_shown(project, case, record, trouble):
        return record
    assert fresh is not None
    return fresh


def _warning(project: Project, chapter: Chapter, from_record: bool) -> str | None:
    if not chapter.trouble:
        return None
    opening = f"This chapter's {kind_of(project, chapter.case)} is {chapter.trouble}."
    if from_record:
        return f"{opening} The outputs below are the record's, and a new run may give others."
    return (
        f"{opening} The outputs below are from a fresh run on the machine that built the site, "
        "and the text may describe results that it lacks."
    )


def _stage(project: Project, chapters: list[Chapter], want_fresh: bool, stage: Path) -> None:
    copy_tree(project.root / "book", stage, "recorded")
    contents = with_cases(project.root / "book" / "_toc.yml", project.cases())
    (stage / "_toc.yml").write_bytes(contents)
    entries = entries_of(contents, project.cases())
    chapters = sorted(chapters, key=lambda one: list(entries).index(one.case))
    chosen = {one.case: _shown(project, one, want_fresh) for one in chapters}
    shown = presented(project, chosen)
    pages = {}
    for number, chapter in enumerate(chapters):
        case, source = chapter.case, project.notebook(chapter.case)
        from_record = chosen[case] is chapter.record
        warning = _warning(project, chapter, from_record)
        pages[case] = page(source, shown[case], chapter.fresh, warning)
        write_notebook(pages[case], stage / "chapters" / f"{case}.ipynb")
        write_values(source, shown[case])
        write_notebook(download(source), stage / "downloads" / f"{case}.ipynb")
        if from_record:
            chapters[number] = chapter._replace(record=shown[case])
        else:
            chapters[number] = chapter._replace(fresh=shown[case])
    titles = {case: entry.short_title for case, entry in entries.items()}
    (stage / "status.md").write_text(status_page(chapters, shown, titles), encoding="utf-8")
    add_cards(project, stage, entries, pages)

    config = yaml.safe_load((project.root / "_config.yml").read_bytes())
    config["sphinx"]["config"] |= vendor.settings(project.output / "vendor", stage / "assets")
    extensions = config["sphinx"].get("extra_extensions") or []
    config["sphinx"]["extra_extensions"] = [*extensions, "helpers.publish.site.verbatim"]
    (stage / "_config.yml").write_text(yaml.safe_dump(config), encoding="utf-8")


def _jupyter_book(stage: Path, package: Path) -> Path:
    script = "import sys; sys.modules['rfc3987_syntax'] = None\n"  # as `casebook` itself does
    script += "import gc; gc.set_threshold(200_000)\n"  # Sphinx keeps nearly all that it makes
    script += "import atexit; atexit.register(gc.freeze)\n"
    script += "from jupyter_book.cli.main import main; main()"
    command = [sys.executable, "-c", script, "build", ".", "-W", "-n", "--keep-going", "-q"]
    ended = run_captured(command, importing(package), cwd=stage)  # the API page imports it
    if ended.status != 0:
        log = re.sub(r"\x1b\[[\d;]*m", "", ended.stderr).replace(f"{stage}/", "").splitlines()
        warnings = [line for line in log if re.search("WARNING|ERROR|CRITICAL", line)]
        details = "\n".join(warnings or log[-20:])
        raise Failure(f"Jupyter Book failed, so the site was left as it was:\n{details}")
    return stage / "_build" / "html"


def check_destination(out: Path) -> None:
    """Refuse, before any work is done, a folder that is someone's own or cannot be written."""
    if out.exists() and not (out / MANIFEST).exists():
        others = not out.is_dir() or {entry.name for entry in out.iterdir()} - HOSTING
        if others:
            raise InputError(
                f"{out} holds something other than a built casebook; choose another --out"
            )
    _read_manifest(out)
    check_writable(out)


def install(html: Path, out: Path) -> None:
    """Replace the last build's files with those in `html`."""
    (html / ".nojekyll").touch()
    for left_behind in out.glob(f"{MANIFEST}-*/"):  # the hidden copy of a build that was killed
        shutil.rmtree(left_behind)
    new, present, old = _files(html), _files(out), _read_manifest(out)
    if old is None:
        old = {name for name in present if name in new or _looks_built(name, html)}
    if taken := sorted(new & present - old - HOSTING):
        raise InputError(f"{out / taken[0]} is not from a build, and this one would replace it")
    _write_manifest(out, old | new)  # so that a build which is cut short can still be replaced
    with tempfile.TemporaryDirectory(dir=out, prefix=f"{MANIFEST}-") as folder:
        copy = Path(shutil.copytree(html, Path(folder, "new")))  # a full disk stops it here
        for name in new:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).replace(out / name)
    for name in old & present - new:
        (out / name).unlink()
        with suppress(OSError):  # the folder is not empty
            os.removedirs((out / name).parent)
    _write_manifest(out, new)


def _files(folder: Path) -> set[str]:
    names = set()
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        names |= {Path(parent, name).relative_to(folder).as_posix() for name in files}
    return names


def _read_manifest(out: Path) -> set[str] | None:
    """Return the files of the last build, or None if its manifest is empty."""
    if not (out / MANIFEST).exists():
        return set()
    if not (content := (out / MANIFEST).read_bytes()):
        return None
    with suppress(ValueError, KeyError, TypeError):
        if (manifest := json.loads(content))["format"] == MANIFEST_FORMAT:
            return set(manifest["files"])
    raise InputError(f"{out / MANIFEST} is damaged, or from a later release; empty it to go on")


def _looks_built(name: str, html: Path) -> bool:
    """Return whether a file is in one of Sphinx's own folders, or is a page among other pages."""
    top, _, rest = name.partition("/")
    return bool(rest) and (html / top).is_dir() and (top.startswith("_") or rest.endswith(".html"))


def _write_manifest(out: Path, names: set[str]) -> None:
    text = json.dumps({"format": MANIFEST_FORMAT, "files": sorted(names)}, indent=0)
    write_whole(out / MANIFEST, text.encode())
