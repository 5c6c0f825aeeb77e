"""Take credentials, and one machine's paths, out of an executed notebook."""

import base64
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from helpers.publish.cells import INJECTED, code_cells
from helpers.publish.credentials import Credentials
from helpers.publish.project import tags
from helpers.publish.widgets import state_of


def mask_credentials(
    notebook: NotebookNode, credentials: Credentials, parameters: Mapping[str, Any]
) -> None:
    """Mask credentials in outputs and widgets, and put `parameters` in papermill's cell."""

    def mask(holder: dict[str, Any], keys: Iterable[str]) -> None:
        holder.update({key: credentials.masked(holder[key]) for key in keys if key in holder})

    for cell in code_cells(notebook):
        if INJECTED in tags(cell):
            lines = [f"{name} = {value!r}" for name, value in parameters.items()]
            cell.source = "\n".join(["# Parameters", *lines, ""])
        for output in cell.outputs:
            mask(output, ["text", "evalue", "traceback"])
            data, metadata = output.get("data", {}), output.get("metadata", {})
            mask(data, [kind for kind in data if kind not in ("image/png", "image/jpeg")])
            mask(metadata, metadata.keys() - {"casebook"})
            claim = metadata.get("casebook", {}).get("claim", {})
            mask(claim, ["sentence", "value", "unit", "condition", "needs"])
    for model in state_of(notebook).values():
        state = model["state"]
        mask(state, [key for key in state if not key.startswith(("_model", "_view"))])
        if model["model_name"] == "PasswordModel":
            state["value"] = ""
        for buffer in model.get("buffers", []):
            if credentials.are_in_bytes(base64.b64decode(buffer["data"])):
                buffer["data"] = ""


def scrub(notebook: NotebookNode, root: Path, parameters: Iterable[Any]) -> None:
    """Shorten the paths in outputs, data and metadata. The notebook's own cells are left alone."""
    short = {tempfile.gettempdir(): "<tmp>", str(Path.home()): "~", sys.prefix: "<python>"}
    short |= {entry: "<site>" for entry in sys.path if entry}
    short |= {str(Path.cwd()): ".", str(root): "."}
    short |= {v.rstrip("/"): f".../{Path(v).name}" for v in parameters if isinstance(v, str)}
    folders = sorted((f for f in short if f.startswith("/") and f != "/"), key=len, reverse=True)
    # A path starts at a boundary or after a colour code, so base64 data never matches.
    start = r"(?:(?<![\w+/.-])|(?<=\[\dm)|(?<=[\[;]\d\dm))"
    pattern = re.compile(rf"{start}({'|'.join(map(re.escape, folders))})(?![\w+-])")

    def clean(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: short[match[1]], value)
        if isinstance(value, list):
            return [clean(item) for item in value]
        if isinstance(value, dict):
            return NotebookNode(
                {k: v if k.startswith("image/") else clean(v) for k, v in value.items()}
            )
        return value

    notebook.metadata = clean(notebook.metadata)
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = clean(cell.outputs)
        if "casebook" in cell.metadata:
            cell.metadata.casebook = clean(cell.metadata.casebook)
        if INJECTED in tags(cell):
            cell.source = clean(cell.source)
