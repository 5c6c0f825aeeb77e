"""Find code that this process has put in place of transformers' own."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

# transformers, and the packages whose decorators and base classes it uses.
LIBRARIES = {"transformers", "torch", "kernels", "accelerate", *sys.stdlib_module_names}


def patches_in(model: nn.Module) -> list[str]:
    """Return the replaced classes, methods and functions of a model that transformers built."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    stock = {kind for kind in classes if _is_stock(kind.__module__)}
    found = {kind.__name__ for kind in classes - stock}
    for kind in stock:
        found.update(f"{kind.__name__}.{name}" for name in _foreign_functions(kind))
    for name in {kind.__module__ for kind in stock if kind.__module__.startswith("transformers.")}:
        file = sys.modules[name]
        # A file may also import a function, such as a kernel, from another package.
        found.update(f for f in _foreign_functions(file) if f"def {f}(" in inspect.getsource(file))
    return sorted(found)


def _foreign_functions(owner: Any) -> Iterator[str]:
    for name, value in vars(owner).items():
        # functools.wraps copies __module__, and leaves __globals__ as it is.
        if inspect.isfunction(value) and not _is_stock(value.__globals__.get("__name__", "")):
            yield name


def _is_stock(module: str) -> bool:
    return module.partition(".")[0] in LIBRARIES
