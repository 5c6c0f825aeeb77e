"""Where the book is: around the working directory, in a checkout, or in the installed package."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = PACKAGE / "shipped"  # in a wheel, the notebooks and the book are here


def find_root() -> Path | None:
    """Return the nearest folder with `notebooks/` and `book/`, or else this package's own book."""
    here = Path.cwd()
    for folder in (here, *here.parents, PACKAGE.parent, SHIPPED):
        if (folder / "notebooks").is_dir() and (folder / "book" / "_toc.yml").is_file():
            return folder
    return None
