"""A report, in Markdown, of the claims in some runs that no longer hold."""

import re
from collections.abc import Sequence

from helpers.errors import one_line
from helpers.publish.runs import Run
from helpers.values import worded


def misses(runs: Sequence[Run]) -> tuple[str, bool]:
    """The report, and whether every run passed with every claim that it could check."""
    rows, lines = [], []
    for run in runs:
        case = _text(run.facts.case)
        ending = (
            run.tally() if run.passed else f"**{run.facts.status}**: {_text(run.facts.problem)}"
        )
        lines.append(f"- {case}: {ending}")
        for id, claim in run.claims.items():
            if claim["status"] in ("failed", "not reproduced"):
                cause = " ".join(filter(None, [claim["depends_on"], claim["version"]]))
                cells = [id, claim["status"], worded(claim["value"]), claim["condition"], cause]
                rows.append(f"| {case} | {' | '.join(map(_text, cells))} |")
    if rows:
        lines += ["", "| Case | Claim | Status | Measured | Expected | Depends on |"]
        lines += ["|---|---|---|---|---|---|", *rows]
    packages = runs[0].facts.environment.get("packages", {})
    lines += ["", _text(", ".join(f"{name} {version}" for name, version in packages.items()))]
    all_held = not rows and all(run.passed for run in runs)
    heading = "Every claim that ran has held" if all_held else "Some claims no longer reproduce"
    return "\n".join([f"## {heading}", "", *lines]), all_held


def _text(value: object) -> str:
    """Text that stays text in Markdown, and is still easy to read in a terminal."""
    return re.sub(r"[\\`*_~|<>\[\]&$]", r"\\\g<0>", one_line(value))
