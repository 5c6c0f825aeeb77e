"""The saved state of a notebook's widgets, which lets a page draw them without a kernel."""

import json
import re
from typing import Any

from nbformat import NotebookNode

STATE, VIEW = (f"application/vnd.jupyter.widget-{part}+json" for part in ("state", "view"))


def state_of(notebook: NotebookNode) -> dict[str, Any]:
    return dict(notebook.metadata.get("widgets", {}).get(STATE, {}).get("state", {}))


def keep_widgets(notebook: NotebookNode, state: dict[str, Any]) -> None:
    """Save in the notebook the part of `state` that its outputs show."""
    shown = (o.get("data", {}) for cell in notebook.cells for o in cell.get("outputs", []))
    found = {data[VIEW]["model_id"] for data in shown if VIEW in data} & state.keys()
    parts = {id: set(re.findall(r"IPY_MODEL_(\w+)", json.dumps(m))) for id, m in state.items()}
    links = {id for id, model in state.items() if "Link" in model["model_name"]}
    kept: set[str] = set()
    while found - kept:
        kept |= found
        found = {part for id in kept for part in parts[id] & state.keys()}
        found |= {id for id in links if parts[id] & kept}
    notebook.metadata.pop("widgets", None)
    if kept:
        saved = {id: model for id, model in state.items() if id in kept}
        notebook.metadata.widgets = {STATE: dict(state=saved, version_major=2, version_minor=0)}
