"""The page that sets each claim's fresh result beside its record."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from helpers.publish.pages import literal, provenance
from helpers.publish.runs import Run
from helpers.values import worded


class Chapter(NamedTuple):
    """A case, its record with what is wrong with it, and its current run on this machine."""

    case: str
    record: Run | None
    trouble: str | None
    fresh: Run | None


def status_page(chapters: Sequence[Chapter]) -> str:
    lines = [
        "# Status of every claim",
        "",
        "Each chapter's record stands beside a fresh run on the machine that built this site.",
        "A CPU runs a smaller problem, so its values differ. The manual says",
        "[what each status means](manual/claims.md).",
    ]
    for case, record, trouble, fresh in chapters:
        recorded = provenance(record) if record else "" if trouble else "there is none."
        recorded += f" **It is {literal(trouble)}.**" if trouble else ""
        lines += [
            f"\n## {literal(case)}\n",
            f"{{doc}}`chapters/{case}`\n",
            f"- Record: {recorded}",
            f"- Fresh run: {provenance(fresh) if fresh else 'none of the current code.'}\n",
        ]
        runs = {"Record": record, "Fresh run": fresh}
        columns = {head: run.claims for head, run in runs.items() if run and run.claims}
        if columns:
            lines += [f"| Claim | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
        worded_by = [*columns.values(), *list(columns.values())[:1]]  # the first has today's words
        for id, claim in {id: c for claims in worded_by for id, c in claims.items()}.items():
            results = " | ".join(_result(claims.get(id)) for claims in columns.values())
            lines.append(f"| **{literal(id)}**<br>{literal(claim['sentence'])} | {results} |")
    return "\n".join(lines) + "\n"


def _result(claim: Any) -> str:
    if claim is None:
        return ""
    if claim["status"] == "not run":
        detail = f"needs {claim['needs']}"
    else:
        detail = f"{worded(claim['value'])} {claim['unit']}"
    badge = f'<span class="status {literal(claim["status"].replace(" ", "-"))}">'
    return f"{badge}{literal(claim['status'])}</span><br>{literal(detail)}"
