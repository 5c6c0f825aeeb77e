"""Compile a function with Inductor, and read the code that it generates."""

import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any
from unittest import mock

import torch

KERNEL = re.compile(r"^(\w+) = async_compile\.\w+\(.*?'''(.*?)'''", re.MULTILINE | re.DOTALL)
HOST = re.compile(r"^( *)def call\(.*?\n(.*?^\1    return .*?$)", re.MULTILINE | re.DOTALL)
BUFFER = re.compile(r"(\w+) = empty_strided_\w+\((\(.*?\)), \(.*?\), torch\.(\w+)\)")
BOILERPLATE = re.compile(r"#|del |args\.clear|assert_|with torch\.|torch\.cuda\.|\w*stream\d* =")
KINDS = {
    "triton_poi": "pointwise",
    "triton_per": "persistent",
    "triton_red": "looped",
    "cpp": "C++",
}


@dataclass(frozen=True)
class GeneratedCode:
    """What Inductor wrote for one function. Its comments are left out, since they hold paths."""

    kernels: dict[str, str]
    """Each generated kernel's source, by name. Calls to library kernels are only in `host`."""
    kinds: list[str]
    """For each of those: "pointwise", "persistent" or "looped" in Triton, "C++", or "other"."""
    buffers: list[tuple[str, str]]
    """The shape and dtype of each tensor that `host` allocates for them."""
    host: str
    """The Python that allocates the buffers and launches the kernels."""


def compile_and_read(
    function: Callable[..., Any],
    *inputs: Any,
    options: Mapping[str, Any] | None = None,
    dynamic: bool = False,
) -> tuple[Callable[..., Any], GeneratedCode]:
    """Compile `function` as one graph, and call it once. Return it, and the code that ran.

    `options` and `dynamic` are those of `torch.compile`. Each use compiles afresh, so a sweep
    never reaches Dynamo's limit on recompiling, and other compiled functions are left alone.
    """
    from torch._inductor.graph import GraphLowering  # slow to import

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    # Dynamo keeps its cache on the code object. Inductor's cache of graphs could answer with
    # code that was planned for other sizes.
    fresh = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    settings = {"fx_graph_cache": False, "fx_graph_remote_cache": False, **(options or {})}
    compiled = torch.compile(fresh, fullgraph=True, dynamic=dynamic, options=settings)
    sources: list[str] = []
    with mock.patch.object(GraphLowering, "save_output_code", sources.append):
        compiled(*inputs)
    if not sources:
        raise RuntimeError(
            "Inductor generated no code: the function computes nothing, or compiling is turned off"
        )
    return compiled, read_code(sources[-1])


def read_code(source: str) -> GeneratedCode:
    """Pick the kernels and their launches out of a Python module that Inductor wrote."""
    host = HOST.search(source)
    if host is None:
        raise ValueError("this is no Python module of Inductor's: it has no function `call`")
    kernels = {name: _body(text) for name, text in KERNEL.findall(source)}
    lines = (line.partition("  #")[0].strip() for line in map(str.strip, host[2].splitlines()))
    return GeneratedCode(
        kernels=kernels,
        kinds=[next((KINDS[k] for k in KINDS if name.startswith(k)), "other") for name in kernels],
        buffers=[(shape, dtype) for _, shape, dtype in BUFFER.findall(host[2])],
        host="\n".join(line for line in lines if line and not BOILERPLATE.match(line)),
    )


def _body(kernel: str) -> str:
    """Return a kernel's function, without the imports and settings before it."""
    found = re.search(r'^(def |extern "C")', kernel, re.MULTILINE)
    return textwrap.dedent(kernel[found.start() if found else 0 :]).strip()
