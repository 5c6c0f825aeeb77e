"""The figure on a chapter's card: one of the chapter's own, made small."""

import base64
import io
import re
from collections.abc import Iterator, Mapping
from html import unescape
from typing import Any, NamedTuple

from nbformat import NotebookNode
from PIL import Image

from helpers.publish import widgets
from helpers.runtime.errors import InputError

LARGEST = (640, 400)  # pixels: twice a card's figure, for dense screens
IMAGE = re.compile(r'<img\b[^>]*\bsrc="data:image/png;base64,([^"]+)"[^>]*>')


class Cover(NamedTuple):
    png: bytes
    alt: str


def cover_of(case: str, page: NotebookNode, cell_id: object = None) -> Cover | None:
    """The first figure of that cell, or else of the page. None if the page has no figure.

    The cell may have drawn nothing in this run, for want of a GPU.
    """
    named = [cell for cell in page.cells if cell.id == cell_id]
    if cell_id is not None and not named:
        raise InputError(f"{case}: its metadata's cover is {cell_id!r}, and no cell has that id")
    state = widgets.state_of(page)
    outputs = (output for cell in [*named, *page.cells] for output in cell.get("outputs", []))
    for output in outputs:
        for encoded, alt in _figures(output.get("data", {}), state):
            try:
                return Cover(_small(base64.b64decode(encoded)), alt or f"A figure from {case}")
            except (ValueError, OSError):  # not an image after all, so try the next
                continue
    return None


def _figures(data: Mapping[str, Any], state: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each figure in an output, in base 64, with its alternative text."""
    html = data.get("text/html", "")
    if widgets.VIEW in data:
        html = _on_view(data[widgets.VIEW]["model_id"], state)
    for image in IMAGE.finditer(html):
        alt = re.search(r'\salt="([^"]*)"', image[0])
        yield image[1], unescape(alt[1]) if alt else ""
    if "image/png" in data:
        yield data["image/png"], ""


def _on_view(model_id: str, state: Mapping[str, Any]) -> str:
    """The HTML that a widget shows before it is touched."""
    model = state.get(model_id.removeprefix("IPY_MODEL_"), {}).get("state", {})
    children = model.get("children", [])
    if (selected := model.get("selected_index")) is not None:
        children = children[selected : selected + 1]
    return str(model.get("value", "")) + "".join(_on_view(child, state) for child in children)


def _small(png: bytes) -> bytes:
    figure = Image.open(io.BytesIO(png)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", figure.size, "white"), figure).convert("RGB")
    image.thumbnail(LARGEST, Image.Resampling.LANCZOS)
    small = io.BytesIO()
    image.quantize(128, Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
    return small.getvalue()
