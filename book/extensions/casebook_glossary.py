"""Link the first use of each of the glossary's terms in a chapter."""

import re
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.addnodes import pending_xref

GLOSSARY = "primer/glossary.md"
# These are everyday words too, so they are linked only where the text puts them in italics.
ONLY_IN_ITALICS = {
    *("alias", "buffer", "claim", "grid", "guard", "head", "in place", "offset", "program"),
    *("record", "reduction", "state", "view"),
}


def terms_in(glossary: str) -> list[list[str]]:
    """The names of each entry. They stand on lines of their own, above its indented text."""
    entries = re.findall(r"(?m)((?:^[^\s:`#].*\n)+)  \S", glossary)
    return [entry.splitlines() for entry in entries]


def link_terms(app: Any, tree: nodes.document) -> None:
    glossary = Path(app.srcdir, GLOSSARY)
    if not app.env.docname.startswith("chapters/") or not glossary.exists():
        return
    entries = terms_in(glossary.read_text(encoding="utf-8-sig"))
    linked = {str(node["reftarget"]).lower() for node in tree.findall(pending_xref)}
    prose = _prose(tree)
    for names in sorted(entries, key=lambda names: -len(names[0])):  # "KV cache" before "cache"
        if not linked & {name.lower() for name in names}:
            _link_first(names, prose, app.env.docname)


def _link_first(names: list[str], prose: list[nodes.Text], page: str) -> None:
    patterns = {name: _pattern(name) for name in names}
    for place, text in enumerate(prose):
        for name, pattern in patterns.items():
            if name in ONLY_IN_ITALICS and not isinstance(text.parent, nodes.emphasis):
                continue
            if match := pattern.search(text):
                shown = nodes.inline("", match[0], classes=["xref", "std", "std-term"])
                options = {"refdomain": "std", "reftype": "term", "refexplicit": True}
                link = pending_xref("", shown, reftarget=name, refdoc=page, **options)
                before, after = nodes.Text(text[: match.start()]), nodes.Text(text[match.end() :])
                text.parent.replace(text, [before, link, after])
                prose[place : place + 1] = [before, after]
                return


def _pattern(name: str) -> re.Pattern[str]:
    """The name as a whole word, in the plural too, and at the start of a sentence."""
    first = f"[{name[0]}{name[0].upper()}]"
    rest = r"\s+".join(map(re.escape, name[1:].split(" ")))
    return re.compile(rf"(?<![\w-]){first}{rest}s?(?![\w-])")


def _prose(tree: nodes.document) -> list[nodes.Text]:
    """Running text that shows without unfolding anything."""
    found, folded = [], 0
    for node in tree.findall(lambda node: isinstance(node, nodes.raw | nodes.Text)):
        if isinstance(node, nodes.raw):
            folded += node.astext().count("<details") - node.astext().count("</details")
        elif not folded and _is_running_text(node.parent):
            found.append(node)
    return found


def _is_running_text(node: nodes.Element) -> bool:
    while isinstance(node, nodes.emphasis | nodes.strong):
        node = node.parent
    holder, classes = node, set()
    while holder is not None:
        classes |= set(holder.get("classes", [])) | {holder.tagname}
        holder = holder.parent
    return isinstance(node, nodes.paragraph) and not classes & {"provenance", "warning", "cell"}


def setup(app: Any) -> dict[str, bool]:
    app.connect("doctree-read", link_terms)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
