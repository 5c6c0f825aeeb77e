"""The landing page's cases: a card for each, in the groups and the order of the contents."""

from collections.abc import Mapping
from html import escape
from itertools import groupby
from pathlib import Path
from urllib.parse import quote

from nbformat import NotebookNode

from helpers.publish.contents import Entry
from helpers.publish.covers import Cover, cover_of
from helpers.publish.listings import PARTS, Summary, summary_of
from helpers.publish.markup import literal
from helpers.publish.project import Project, write_whole

MARKER = b"<!-- cases -->"  # in the landing page, where the cards go


def add_cards(
    project: Project, stage: Path, entries: Mapping[str, Entry], pages: Mapping[str, NotebookNode]
) -> None:
    """Put the cards in the staged landing page, and their figures among its assets."""
    index = stage / "index.md"
    if not index.exists() or MARKER not in index.read_bytes():
        return
    cards = {}
    for case, entry in entries.items():
        source = project.notebook(case)
        # The page's own summary has the values of the run that it shows.
        if summary_of(source) and (summary := summary_of(pages[case])):
            cover = cover_of(case, pages[case], source.metadata.get("casebook", {}).get("cover"))
            if cover:
                write_whole(stage / "assets" / "covers" / f"{case}.png", cover.png)
            cards[case] = _card(case, entry.short_title or case, summary, cover)
    blocks = []
    for group, cases in groupby(cards, key=lambda case: entries[case].group):
        blocks += [f"## {literal(group or 'Cases')}", '<div class="case-cards">']
        blocks += [*(cards[case] for case in cases), "</div>"]
    text = "\n\n".join(blocks) + "\n"
    index.write_bytes(index.read_bytes().replace(MARKER, text.encode()))


def _card(case: str, short_title: str, summary: Summary, cover: Cover | None) -> str:
    """Markdown inside HTML, so the blank lines matter. The link takes its page's title."""
    figure = f"<span>{literal(short_title)}</span>"
    if cover:
        alt = escape(" ".join(cover.alt.split()))
        figure = f'<img src="_static/covers/{quote(case)}.png" alt="{alt}" loading="lazy">'
    leads = [f"**{part}** {lead}." for part, lead in zip(PARTS, summary[1:], strict=True)]
    leads = [lead.replace("](../", "](") for lead in leads]  # this page is above the chapters
    opening = f'<div class="case-card"><div class="case-cover">{figure}</div>'
    return "\n\n".join([opening, f"{{doc}}`chapters/{case}`", *leads, "</div>"])
