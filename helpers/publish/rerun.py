"""Check that after Run All, each cell can be run again alone with the same result."""

import copy
import re

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from helpers.publish.cells import code_cells, inputs_of
from helpers.publish.learners import has_work
from helpers.publish.observer import Observer
from helpers.publish.project import tags

TAG = "run-again"
TIMED = "helpers.performance.exclusive:alone"


def with_repeats(source: NotebookNode, has_parameters: bool) -> NotebookNode:
    """The notebook, and then each of its cells from last to first, so that none leads up to one."""
    longer, worked = copy.deepcopy(source), has_work(source)
    for number, cell in reversed(list(enumerate(code_cells(source)))):
        restores_defaults = has_parameters and "parameters" in tags(cell)
        if not restores_defaults and not (worked and "exercise" in tags(cell)):
            about = {"tags": [TAG], "repeats": cell.id}
            longer.cells.append(new_code_cell(cell.source, id=f"{TAG}-{number}", metadata=about))
    return longer


def take_repeats(notebook: NotebookNode, observer: Observer) -> str:
    """Remove the repeats from an executed notebook, and say which one differed, if any did."""
    repeats = [cell for cell in notebook.cells if TAG in tags(cell)]
    notebook.cells = [cell for cell in notebook.cells if TAG not in tags(cell)]
    first = {cell.id: cell for cell in notebook.cells}
    read = {name for cell in code_cells(notebook) for name in inputs_of(cell)}
    for cell in (cell for cell in repeats if cell.source.strip()):
        where, seen = f"cell {cell.metadata.repeats}: run again alone,", observer.seen.get(cell.id)
        if error := next((o for o in cell.outputs if o.output_type == "error"), None):
            return f"{where} it gives {error.ename}: {' '.join(error.evalue.split())[:300]}"
        if cell.execution_count is None or seen is None:
            return f"{where} it did not finish"
        if TIMED in seen.used:  # a time or a peak is never quite the same twice
            continue
        if changed := seen.changed & read:  # a cell's own scratch variables do not matter
            return f"{where} it changes {', '.join(sorted(changed))}"
        if _shown(cell) != _shown(first[cell.metadata.repeats]):
            return f"{where} it shows something else"
    return ""


def _shown(cell: NotebookNode) -> str:
    """What a cell shows, without warnings, progress bars and addresses in memory."""
    texts = [
        output.get("text") or output.get("data", {}).get("text/plain", "")
        for output in cell.outputs
        if output.get("name") != "stderr"
    ]
    return re.sub(r"0x[0-9a-f]{6,}", "", "".join(texts))
