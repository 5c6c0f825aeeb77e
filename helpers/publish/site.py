"""Build the site in a staging folder, and put it in place only if all went well."""

import importlib.util
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import yaml

from helpers.publish import destination, records, vendor
from helpers.publish.authoring import with_cases
from helpers.publish.contents import entries_of
from helpers.publish.jupyter_kernel import importing
from helpers.publish.landing_page import add_cards
from helpers.publish.pages import download, page
from helpers.publish.presenting import presented
from helpers.publish.project import Project, copy_tree, write_notebook
from helpers.publish.quotes import write_values
from helpers.publish.run_folder import RunFolder
from helpers.publish.runner import run_case
from helpers.publish.runs import Run
from helpers.publish.status_page import Chapter, status_page
from helpers.runtime.errors import Failure, InputError

MARKER = destination.MARKER  # released under this name


def build(project: Project, out: Path, fresh: bool = False) -> None:
    """Write the site to `out`. With `fresh`, pages show this machine's runs, not the records."""
    out = out.resolve()
    if importlib.util.find_spec("jupyter_book") is None:
        raise InputError("jupyter-book is not installed; `casebook doctor` has the command")
    destination.check(out)
    chapters = [_chapter(project, case, fresh) for case in project.cases()]
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder, "book")
        _stage(project, chapters, fresh, stage)
        destination.install(_jupyter_book(stage, project.package), out)


def _chapter(project: Project, case: str, want_fresh: bool) -> Chapter:
    """Gather a case's runs, and run it now if its page needs a fresh run that is not there."""
    record, trouble = records.look_up(project, case)
    fresh = Run.find(project.runs, case)
    if fresh and fresh.staleness(project, case):
        fresh = None
    if fresh is None and (want_fresh or not records.can_be_shown(project, case, record, trouble)):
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
    case, record, trouble, fresh = chapter
    run = (
        record if not want_fresh and records.can_be_shown(project, case, record, trouble) else fresh
    )
    assert run is not None
    return run


def _warning(project: Project, chapter: Chapter, from_record: bool) -> str | None:
    if not chapter.trouble:
        return None
    opening = f"This chapter's {records.kind_of(project, chapter.case)} is {chapter.trouble}."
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
        chapters[number] = chapter._replace(**{"record" if from_record else "fresh": shown[case]})  # type: ignore[arg-type]
    titles = {case: entry.short_title for case, entry in entries.items()}
    (stage / "status.md").write_text(status_page(chapters, shown, titles), encoding="utf-8")
    add_cards(project, stage, entries, pages)

    config = yaml.safe_load((project.root / "_config.yml").read_bytes())
    config["sphinx"]["config"] |= vendor.settings(project.output / "vendor", stage / "assets")
    extensions = config["sphinx"].get("extra_extensions") or []
    config["sphinx"]["extra_extensions"] = [*extensions, "helpers.publish.verbatim"]
    (stage / "_config.yml").write_text(yaml.safe_dump(config), encoding="utf-8")


def _jupyter_book(stage: Path, package: Path) -> Path:
    script = "import sys; sys.modules['rfc3987_syntax'] = None\n"  # as `casebook` itself does
    script += "import gc; gc.set_threshold(200_000)\n"  # Sphinx keeps nearly all that it makes
    script += "import atexit; atexit.register(gc.freeze)\n"
    script += "from jupyter_book.cli.main import main; main()"
    command = [sys.executable, "-c", script, "build", ".", "-W", "-n", "--keep-going", "-q"]
    env = importing(package)  # for the API reference
    result = subprocess.run(command, cwd=stage, env=env, capture_output=True, text=True)
    if result.returncode:
        log = re.sub(r"\x1b\[[\d;]*m", "", result.stderr).replace(f"{stage}/", "").splitlines()
        warnings = [line for line in log if re.search("WARNING|ERROR|CRITICAL", line)]
        details = "\n".join(warnings or log[-20:])
        raise Failure(f"Jupyter Book failed, so the site was left as it was:\n{details}")
    return stage / "_build" / "html"
