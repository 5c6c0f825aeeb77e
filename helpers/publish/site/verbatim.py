"""A Sphinx extension that keeps smart quotes off measured values: `--flag` must stay `--flag`."""

from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.transforms import SphinxSmartQuotes, SphinxTransform

from helpers.publish.markdown import VERBATIM


class KeepVerbatim(SphinxTransform):
    """Exempts the text of each verbatim span, and the page of all claims."""

    default_priority = SphinxSmartQuotes.default_priority - 1

    def apply(self, **options: Any) -> None:
        if self.env.docname == "status":
            self.document["support_smartquotes"] = False
        for tag in list(self.document.findall(nodes.raw)):
            if tag.astext() == f"<span {VERBATIM}>":
                place = tag.parent.index(tag) + 1
                tag.parent[place] = nodes.inline(
                    "", "", tag.parent[place], support_smartquotes=False
                )


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_transform(KeepVerbatim)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
