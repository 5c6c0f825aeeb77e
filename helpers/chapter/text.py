"""Text outputs that look the same in JupyterLab and in the book. All text is escaped."""

import inspect
import textwrap
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from types import ModuleType
from typing import Any

from IPython.display import display
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from helpers.chapter.claim_status import worded

TONES = {"good": "#2e9e5b", "bad": "#d64545", "warn": "#d98e04", "quiet": "#8a8f98"}
NOT_MATHS = "tex2jax_ignore mathjax_ignore"


def emit(html: str, text: str, **stored: Any) -> None:
    """Show an output. `stored` goes into its metadata, where the runner finds it."""
    data = {"text/html": f'<div class="casebook {NOT_MATHS}">{html}</div>', "text/plain": text}
    display(data, raw=True, metadata={"casebook": stored} if stored else {})


def card(heading: str, body_html: str, tone: str) -> str:
    """Return a box with a coloured edge."""
    color = TONES[tone]
    return (
        f'<div class="casebook-card" style="border-left:4px solid {color};background:{color}1c;'
        'padding:.45em .8em;margin:.3em 0;overflow-wrap:anywhere">'
        f"<small><b>{escape(heading)}</b></small><br>{body_html}</div>"
    )


def note(heading: str, text: str) -> None:
    """Show a caution about this run, such as that a stand-in took a library's place."""
    emit(card(heading, escape(text), "warn"), f"{heading}: {text}")


def table(rows: Iterable[Mapping[str, Any]]) -> None:
    """Show one row for each mapping, with its keys as the column heads."""
    rows = list(rows)
    heads = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[worded(_scalar(row.get(head, ""))) for head in heads] for row in rows]

    def line(tag: str, texts: list[str]) -> str:
        return "".join(f'<{tag} style="text-align:left">{escape(t)}</{tag}>' for t in texts)

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in cells)
    html = f"<table><thead><tr>{line('th', heads)}</tr></thead><tbody>{body}</tbody></table>"
    text = "\n".join(" | ".join(row) for row in [heads, *cells])
    emit(f'<div style="overflow-x:auto">{html}</div>', text)


def listing(definition: Any) -> None:
    """Show the source of a function or class, so that the page cannot drift from the code."""
    definition = getattr(definition, "fn", definition)  # a Triton kernel wraps its function
    _code(f"{definition.__module__}.{definition.__qualname__}", inspect.getsource(definition))


def excerpt(module: ModuleType, text: str, before: int = 0, after: int = 0) -> None:
    """Show the first line of an installed module that contains `text`, and the lines around it."""
    lines = Path(inspect.getfile(module)).read_text(encoding="utf-8").splitlines()
    name = module.__name__.replace(".", "/") + ".py"
    found = next((number for number, line in enumerate(lines) if text in line), None)
    if found is None:
        emit(card(name, f"This version has no line with “{escape(text)}”.", "warn"), "not found")
        return
    first, end = max(0, found - before), min(len(lines), found + after + 1)
    where = f"line {end}" if end - first == 1 else f"lines {first + 1} to {end}"
    _code(f"{name}, {where}", "\n".join(lines[first:end]), marked=[found - first + 1])


def _code(title: str, source: str, marked: Iterable[int] = ()) -> None:
    source = textwrap.dedent(source)
    html = highlight(source, PythonLexer(stripnl=False), HtmlFormatter(hl_lines=list(marked)))
    emit(f"<small><b>{escape(title)}</b></small>{html}", f"{title}\n{source}")


def _scalar(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
