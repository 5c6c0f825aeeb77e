"""Figures with alternative text, and a slider over figures that needs no kernel."""

import base64
import io
from collections.abc import Callable, Iterable, Sequence
from html import escape
from itertools import pairwise
from typing import Any

import ipywidgets
import matplotlib.style
from cycler import cycler
from IPython.display import display
from matplotlib.figure import Figure

from helpers.chapter.text import emit

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLORS = {
    "blue": "#0072b2",
    "orange": "#e69f00",
    "green": "#009e73",
    "red": "#d55e00",
    "purple": "#cc79a7",
    "sky": "#56b4e9",
    "grey": "#b4b8be",
}
STYLE = {
    "font.size": 11.5,
    "axes.titlesize": 12,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=list(COLORS.values())),
    "legend.frameon": False,
    "legend.fontsize": 10.5,
    "image.interpolation": "nearest",
}
WIDTH = 6.2  # inches: narrow enough that the text is still legible on a phone

matplotlib.style.use(STYLE)  # for the toolkit's own plots too


def figure(height: float = 3.0, rows: int = 1, columns: int = 1, **options: Any) -> tuple[Any, Any]:
    """Return a figure of the book's width and style, and its axes. `options` go to `subplots`."""
    drawing = Figure(figsize=(WIDTH, height), layout="constrained")
    return drawing, drawing.subplots(rows, columns, **options)


def show(drawing: Figure, alt: str) -> None:
    """Show a figure. `alt` says what it shows to a reader who cannot see it."""
    emit(_image(drawing, alt), f"Figure: {alt}")


def pipeline(stages: Sequence[str], alt: str) -> None:
    """Show a diagram of boxes, joined left to right by arrows."""
    drawing, ax = figure(1.0)
    box = {"boxstyle": "round,pad=0.45", "facecolor": COLORS["sky"] + "55", "edgecolor": "none"}
    labels = [ax.text(i, 0, s, ha="center", va="center", bbox=box) for i, s in enumerate(stages)]
    for i, (left, right) in enumerate(pairwise(labels)):
        ends = {"patchA": left.get_bbox_patch(), "patchB": right.get_bbox_patch()}
        ax.annotate("", (i + 1, 0), (i, 0), arrowprops={"arrowstyle": "->", **ends})
    ax.set(xlim=(-0.5, len(stages) - 0.5), ylim=(-1, 1))
    ax.set_axis_off()
    show(drawing, alt)


def slider(
    label: str, values: Iterable[Any], draw: Callable[[Any], tuple[Figure, str]], start: Any = None
) -> None:
    """Show a slider over `values`. `draw(value)` gives a figure and its alternative text.

    Every figure is drawn now and the browser switches between them, so it works in a static page.
    """
    values = list(values)
    index = 0 if start is None else values.index(start)
    frames = [ipywidgets.HTML(_image(*draw(value))) for value in values]
    stack = ipywidgets.Stack(frames, selected_index=index)
    control = ipywidgets.SelectionSlider(
        options=[str(value) for value in values],
        index=index,
        description=label,
        style={"description_width": "initial"},
        layout={"width": "96%", "max_width": "36em"},
    )
    ipywidgets.jslink((control, "index"), (stack, "selected_index"))
    display(ipywidgets.VBox([control, stack]))


def _image(drawing: Figure, alt: str) -> str:
    if not alt.strip():
        raise ValueError("a figure needs alternative text")
    png = io.BytesIO()
    drawing.savefig(png, format="png", dpi=160, facecolor="white", metadata={"Software": None})
    return (
        f'<img alt="{escape(alt)}" style="width:100%;max-width:{WIDTH * 100:.0f}px" '
        f'src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
    )
