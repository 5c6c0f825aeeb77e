"""The error at each module of a model, and its plot."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

STYLES = {"agrees": ("#8a8f98", "."), "inherits": ("#0072b2", "."), "makes": ("#d55e00", "D")}


class Layer(NamedTuple):
    """One call of one module.

    Attributes:
        module: The module's name.
        call: Which call of it, counted from 0.
        backward: Whether the errors are those of gradients.
        error: The relative error of its worst output.
        own_error: The same when no earlier module's error reaches it. None if not measured.
        role: "agrees", "makes" an error, or "inherits" one.
    """

    module: str
    call: int
    backward: bool
    error: float
    own_error: float | None
    role: str


def plot_layers(layers: Sequence[Layer]) -> Any:
    """A matplotlib figure of each layer's error, in the order in which the layers finish."""
    from matplotlib.figure import Figure

    errors = [e for layer in layers for e in (layer.error, layer.own_error) if e and e < math.inf]
    floor, top = min(errors, default=1e-8) / 10, max(errors, default=1.0) * 10

    def height(error: float) -> float:
        return min(max(error, floor), top)

    figure = Figure(figsize=(6.2, 3.4), layout="constrained")
    ax = figure.subplots()
    own = [(i, height(x.own_error)) for i, x in enumerate(layers) if x.own_error is not None]
    if own:
        ax.plot(*zip(*own, strict=True), "_", color="#009e73", label="own error")
    for role, (color, marker) in STYLES.items():
        if points := [(i, height(x.error)) for i, x in enumerate(layers) if x.role == role]:
            ax.plot(*zip(*points, strict=True), marker, color=color, label=role)
    if turn := next((i for i, layer in enumerate(layers) if layer.backward), 0):
        ax.axvline(turn - 0.5, color="#8a8f98", linestyle=":", label="backward")
    ax.set(yscale="log", ylim=(floor / 2, top * 2), ylabel="relative error")
    ax.set_xlabel("module calls, in the order in which they finish")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    powers = range(math.ceil(math.log10(floor * 4)), math.floor(math.log10(top / 4)) + 1)
    ticks = {10.0**p: f"$10^{{{p}}}$" for p in powers[:: 1 + len(powers) // 7]} | {floor: "0"}
    if any(layer.error == math.inf for layer in layers):
        ticks[top] = "∞"
    ax.set_yticks(list(ticks), list(ticks.values()))
    ax.minorticks_off()
    figure.legend(loc="outside upper center", ncols=5, columnspacing=0.8, handletextpad=0.2)
    return figure
