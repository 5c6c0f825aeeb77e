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
        "Each chapter's GPU record stands beside a fresh run on the machine that built this site.",
        "A CPU runs a smaller problem, so its values differ. The manual says",
        "[what each status means](manual/claims.md).",
    ]
    for case, record, trouble, fresh in chapters:
        recorded = provenance(record) if record else "" if trouble else "none is needed."
        recorded += f" **It is {literal(trouble)}.**" if trouble else ""
        lines += [
            f"\n## {literal(case)}\n",
            f"{{doc}}`chapters/{case}`\n",
            f"- GPU record: {recorded}",
            f"- Fresh run: {provenance(fresh) if fresh else 'none of the current code.'}\n",
        ]
        there, here = (run.claims if run else {} for run in (record, fresh))
        if there or here:
            lines += ["| Claim | GPU record | Fresh run |", "|---|---|---|"]
        for id, claim in (here | there).items():
            name = f"**{literal(id)}**<br>{literal(claim['sentence'])}"
            lines.append(f"| {name} | {_result(there.get(id))} | {_result(here.get(id))} |")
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
