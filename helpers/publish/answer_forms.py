"""A form that checks an exercise in the page, from the answers that its solution was tested on."""

import ast
import json
from html import escape
from typing import Any

from nbformat import NotebookNode

from helpers.publish.cells import code_cells, statements_of

ONLY_LIVE = (
    '<p class="quiz-note">The answer is code. To check yours, run the notebook '
    "with <code>make lab</code>.</p>"
)


def form_for(cell: NotebookNode, notebook: NotebookNode) -> str | None:
    """HTML for the cell that calls `NAME.check(...)`. None for any other cell."""
    if not (name := next((n for n, _ in _calls(cell, "check")), None)):
        return None
    calls = (call for c in code_cells(notebook) for n, call in _calls(c, "solution") if n == name)
    given = _literals(call) if (call := next(calls, None)) else {}
    right = [given.get("answer"), *given.get("also", [])]
    computed = {keyword.arg for keyword in call.keywords} - given.keys() if call else set()
    if not all(map(_can_be_typed, right)) or computed & {"also", "within"}:
        return ONLY_LIVE
    facts = {"right": right, "within": given.get("within", 0), "hint": _hint(name, notebook)}
    if isinstance(right[0], str) and given.get("wrong"):
        choices = "".join(
            f'<label><input type="radio" name="answer" value="{text}"> <code>{text}</code></label>'
            for text in sorted(_escaped(choice) for choice in [*right, *given["wrong"]])
        )
        field = f"<fieldset><legend>Your answer</legend>{choices}</fieldset>"
    else:
        kind = "numbers, with commas between" if isinstance(right[0], list) else "answer"
        field = f'<label>Your {kind} <input name="answer" autocomplete="off"></label>'
    return (
        f'<form class="quiz" data-quiz="{escape(json.dumps(facts))}">{field} '
        '<button>Check</button><output aria-live="polite"></output></form>'
    )


def _escaped(choice: object) -> str:
    """Return HTML on one line, since Markdown would take over again after a blank one."""
    return escape(str(choice)).replace("\n", "&#10;").replace("\r", "&#13;")


def _calls(cell: NotebookNode, method: str) -> list[tuple[str, ast.Call]]:
    found = []
    for statement in statements_of(cell):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), attr)) as call) if attr == method:
                found.append((name, call))
    return found


def _literals(call: ast.Call) -> dict[str, Any]:
    """The call's arguments that are written out as plain values."""
    found = {}
    named = [(keyword.arg or "", keyword.value) for keyword in call.keywords]
    for name, node in [*zip(["answer", "hint"], call.args, strict=False), *named]:
        try:
            found[name] = ast.literal_eval(node)
        except ValueError:
            continue
    return found


def _hint(name: str, notebook: NotebookNode) -> str:
    for statement in (one for cell in code_cells(notebook) for one in statements_of(cell)):
        match statement:
            case ast.Assign([ast.Name(target)], ast.Call() as call) if target == name:
                if hint := _literals(call).get("hint"):
                    return str(hint)
    return ""


def _can_be_typed(answer: Any) -> bool:
    if isinstance(answer, list):
        return all(type(item) in (int, float) for item in answer)
    return type(answer) in (int, float, str)
