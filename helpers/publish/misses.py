"""A report, in Markdown, of the news in some runs: what the chapters did not expect."""

import re
from collections.abc import Sequence
from typing import Any

from helpers.claim_status import NEWS, mend_of, status_of
from helpers.publish.runs import Run
from helpers.runtime.text import one_line
from helpers.values import worded

# Markdown's marks, and the colon or dot by which a viewer would take bare text for an address.
MARKUP = re.compile(r"[\\`*_~|<>\[\]&$]|:(?=//)|(?<=\w)\.(?=[A-Za-z]{2})")


def misses(runs: Sequence[Run], unfinished: Sequence[str] = ()) -> tuple[str, bool]:
    """The report, and whether every run passed with no news. A known mend is no news."""
    rows, lines, news = [], [], set()
    mended: list[str] = []
    for run in runs:
        case = _text(run.facts.case)
        ending = (
            run.tally() if run.passed else f"**{run.facts.status}**: {_text(run.facts.problem)}"
        )
        lines.append(f"- {case}: {ending}")
        for claim in run.claims.values():
            if (status := status_of(claim)) in NEWS:
                news.add(status)
                rows.append(f"| {case} | {' | '.join(map(_text, _cells(claim)))} |")
            elif status == "mended":
                mended.append(f"- {case}: {_text(claim['id'])}, in {_text(mend_of(claim))}")
    for case in unfinished:
        lines.append(f"- {_text(case)}: **unfinished**: its run was killed, or is still going")
    if rows:
        lines += ["", "| Case | Claim | Status | Measured | Expected | Depends on |"]
        lines += ["|---|---|---|---|---|---|", *rows]
    if mended:
        lines += ["", "These faults are gone, as their chapters expect:", "", *mended]
    packages = runs[0].facts.environment.get("packages", {}) if runs else {}
    lines += ["", _text(", ".join(f"{name} {version}" for name, version in packages.items()))]
    if unfinished or not all(run.passed for run in runs):
        news.add("failed")
    return "\n".join([f"## {_heading(news, bool(mended))}", "", *lines]), not news


def _cells(claim: Any) -> list[str]:
    status = status_of(claim)
    cause = " ".join(filter(None, [claim["depends_on"], claim["version"]]))
    cause += f" (mended in {claim['mended_in']})" if claim.get("mended_in") else ""
    expected = f"not {claim['condition']}" if status == "not mended" else claim["condition"]
    return [claim["id"], status, worded(claim["value"]), expected, cause]


def _heading(news: set[str], any_mended: bool) -> str:
    if not news:
        return "Every claim that ran has held" + ", or is known to be mended" * any_mended
    if news == {"not mended"}:
        return "Some faults are there in a release that should have mended them"
    return "Some claims no longer reproduce"


def _text(value: object) -> str:
    """Text that stays text in Markdown, and is still easy to read in a terminal."""
    return MARKUP.sub(r"\\\g<0>", one_line(value))
