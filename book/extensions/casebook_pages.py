"""A Sphinx extension that keeps unused scripts off the book's pages."""

from typing import Any


def drop_thebe(app: Any, page: str, template: str, context: dict[str, Any], tree: Any) -> None:
    """Jupyter Book always adds Thebe's scripts. The book has no use for them, and they throw."""
    for kind in ("script_files", "css_files"):
        files = context.get(kind, [])
        files[:] = [file for file in files if "thebe" not in repr(vars(file)).lower()]


def setup(app: Any) -> dict[str, bool]:
    app.connect("html-page-context", drop_thebe, priority=900)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
