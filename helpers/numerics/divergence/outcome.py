"""What `first_divergence` returns."""

from dataclasses import dataclass
from typing import Any

from helpers.numerics.comparison import Comparison
from helpers.numerics.divergence.coverage import Coverage, TraceCoverage
from helpers.numerics.divergence.layer_errors import Layer, plot_layers
from helpers.numerics.divergence.source_line import Line
from helpers.numerics.report import Location
from helpers.runtime.text import some_of

MOST_LINES = 6
OTHER_SHAPES = "the shapes differ; `select` can cut them to a common part"
SEALED = "it shows only when compiled or fused; run one module at a time, the models agree"


@dataclass(frozen=True, repr=False)
class Divergence(Location):
    """The result of `first_divergence`.

    Attributes:
        module: The module's name. The model itself is "".
        call: Which call of that module, counted from 0.
        output: Which part of its result, such as "[0]" or "['logits']"; "" for a bare tensor.
            For a gradient, what it is the gradient of, such as "input[0]" or "weight".
        difference: Model B's output against model A's. None if their shapes differ.
        agreed: The modules that finished earlier and agreed.
        backward: Whether it is a gradient that differs.
        maker: The module whose own code made this error. That is `module`, unless its input was
            already wrong. None if the model's inputs differ, or the experiment could not run.
        layers: The error and the role of every call that both models made.
        module_b: What model B calls the module.
        notes: What else the experiments found, such as an input that was overwritten.
        coverage: What was compared, and what was not.
        from_inputs: Whether two traces show that the error came in with the models' inputs.
        operation: The operator of model B that makes the error, such as "aten.div". None if no
            single one can be blamed, as when a weight differs; `explanation` says why.
        line: Its line in model B's source, with `.file`, `.number`, `.text` and `.function`.
        line_a: The line of model A that does the same job, or that model B lacks.
        candidates: Where one operation cannot be singled out, each that it may be, with its line.
        explanation: What differs there, or why that is not known.
        stage: The stage of `torch.compile` that makes the difference: "dynamo", "aot_autograd",
            "decompositions", "inductor", or "backend" for any other backend. It is "none" if the
            models differ uncompiled too, "unknown" if no trial decides, and None if nothing is
            compiled.
        subsystem: The part of that stage, by the name that PyTorch's compiler bisector gives it,
            such as "joint_graph_passes", or a setting, such as "emulate_precision_casts".
    """

    module: str
    call: int
    output: str
    difference: Comparison | None
    agreed: tuple[str, ...]
    backward: bool
    maker: str | None
    layers: tuple[Layer, ...]
    module_b: str | None = None
    notes: tuple[str, ...] = ()
    coverage: Coverage | None = None
    from_inputs: bool = False
    operation: str | None = None
    line: Line | None = None
    line_a: Line | None = None
    candidates: tuple[tuple[str, Line | None], ...] = ()
    explanation: str = ""
    stage: str | None = None
    subsystem: str | None = None

    @property
    def findings(self) -> frozenset[str]:
        """The modules that make an error of their own, or else the first that differs."""
        return frozenset(self.makers or [self.module])

    @property
    def skipped(self) -> tuple[str, ...]:
        """What was not compared."""
        return () if self.coverage is None else self.coverage.skipped

    @property
    def environment(self) -> dict[str, tuple[Any, Any]]:
        """For two traces, each fact that differs, with its value in A and in B."""
        return self.coverage.environment if isinstance(self.coverage, TraceCoverage) else {}

    @property
    def makers(self) -> tuple[str, ...]:
        """Every module that makes an error of its own."""
        return tuple(dict.fromkeys(x.module for x in self.layers if x.role == "makes"))

    @property
    def inheritors(self) -> tuple[str, ...]:
        """The modules that are wrong only because of what they were given."""
        names = dict.fromkeys(x.module for x in self.layers if x.role == "inherits")
        makers = self.makers
        return tuple(name for name in names if name not in makers)

    def plot(self) -> Any:
        """A matplotlib figure of the error at each module."""
        return plot_layers(self.layers)

    def __str__(self) -> str:
        where = _name(self.module)
        where += f", in the gradient of {self.output}" if self.backward else self.output
        where += f" (call {self.call + 1})" if self.call else ""
        if self.module_b not in (None, self.module):
            where += f", which is {self.module_b} in model B"
        earlier = ", ".join(("...", *self.agreed[-4:]) if len(self.agreed) > 4 else self.agreed)
        lines = [
            f"first divergence: {where}",
            OTHER_SHAPES if self.difference is None else str(self.difference),
            f"agreed before it: {earlier or 'nothing finished earlier'}",
        ]
        lines += [*self._made_by(), *self._inside(), *(f"note: {note}" for note in self.notes)]
        lines += self._version_lines()
        return "\n".join([*lines, str(self.coverage)] if self.coverage else lines)

    def _inside(self) -> list[str]:
        lines, why = [], self.explanation
        if self.stage == "none":
            lines.append("stage: none; the models differ without torch.compile too")
        elif self.stage:
            part = f" ({self.subsystem})" if self.subsystem else ""
            lines.append(f"stage: {self.stage}{part}; {why}")
            why = ""
        what = self.operation or ("one of several" if self.candidates else "none named")
        if why or self.stage:
            lines.append(f"operation: {what}; {why}" if why else f"operation: {what}")
        lines += [f"  at {self.line}"] if self.line else []
        by_line: dict[Line | None, dict[str, None]] = {}
        for name, line in self.candidates:
            by_line.setdefault(line, {})[name] = None
        for line, names in list(by_line.items())[:MOST_LINES]:
            where = f" at {line}" if line and line != self.line else ""
            lines.append(f"  {some_of(names)}{where}")
        lines += [f"  and {len(by_line) - MOST_LINES} more lines"] * (len(by_line) > MOST_LINES)
        if self.line_a and self.line_a != self.line:
            lines.append(f"  model A: {self.line_a}")
        return lines

    def _made_by(self) -> list[str]:
        if self.layers[0].own_error is None and self.maker is None and not self.from_inputs:
            return ["made by: not known, since the modules cannot be isolated"]
        source = "the inputs, which differ" if self.maker is None else _name(self.maker)
        around = self.maker is not None and f"{self.module}.".startswith(
            f"{self.maker}.".lstrip(".")
        )
        if around and self.maker != self.module:
            source += ", in its own code between its submodules"
        lines = [f"made by: {source}; {len(self.inheritors)} modules inherit an error"]
        others = [_name(name) for name in self.makers if name != self.maker]
        return [*lines, f"other makers: {some_of(others)}"] if others else lines


def _name(module: str) -> str:
    return module or "the model itself"
