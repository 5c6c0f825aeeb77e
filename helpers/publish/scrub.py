"""Take one machine's paths out of an executed notebook."""

import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from helpers.publish.project import tags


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
        if "injected-parameters" in tags(cell):
            cell.source = clean(cell.source)
