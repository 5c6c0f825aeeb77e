"""A serving stack with at most one fault, which a seed chooses, and a check of your answer."""

import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from helpers.numerics.report import Printable
from helpers.systems.serving.spoilers import Plan, plan_of
from helpers.systems.serving.toy_checkpoint import VOCABULARY, write_checkpoint
from helpers.systems.serving.trusted import Reference
from helpers.systems.serving.working_copy import FILES, import_server, write_stack

COMPONENTS = tuple(FILES)
KINDS = (
    "bias",
    "boundary",
    "future-leak",
    "leak",
    "overflow",
    "overwrite",
    "position",
    "precision",
    "stale-state",
    "strides",
    "wrong-weights",
)
FIRST_HINT = (
    "Test each part alone, from the inside out: the weights, the kernels, the model on one "
    "request, a batch, decoding, and the sampler. A part that fails may only inherit the fault."
)


@dataclass(frozen=True, repr=False)
class Reply(Printable):
    """Whether an answer is `right`. If so, `text` explains the fault, and otherwise it hints."""

    right: bool
    text: str
    chapter: str | None = None

    def __bool__(self) -> bool:
        return self.right

    def __str__(self) -> str:
        return self.text


class Challenge:
    """Your own copy of the stack, in `folder`, with its `checkpoint` and a trusted `reference`.

    Args:
        seed: Chooses the weights, and the fault if there is one.
        folder: A new or empty folder, or one from an earlier go at this seed, whose files are
            kept as you left them. The default is a temporary one.
    """

    def __init__(self, seed: int, folder: str | Path | None = None) -> None:
        if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise ValueError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}")
        if folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="challenge-")
            folder = self._temporary.name
        self.seed, self.folder = seed, Path(folder).resolve()
        self.checkpoint = self.folder / "model.safetensors"
        self._misses: set[tuple[str, str]] = set()
        self._fill_folder()
        self.reference = Reference(self.checkpoint)

    def __repr__(self) -> str:
        return f"Challenge(seed={self.seed}, folder={str(self.folder)!r})"

    def start(self) -> Any:
        """A new `Server`, from the folder's files as they are now."""
        return import_server(self.folder)(self.checkpoint)

    def requests(self, *lengths: int) -> list[Int[Tensor, " tokens"]]:
        """Random requests of these lengths, the same at each call."""
        if not lengths or not all(isinstance(n, int) and n > 0 for n in lengths):
            raise ValueError(f"give one or more lengths above 0, as in requests(5, 9): {lengths}")
        generator = torch.Generator().manual_seed(self.seed)
        return [torch.randint(VOCABULARY, (n,), generator=generator) for n in lengths]

    def answer(self, component: str, kind: str = "none") -> Reply:
        """Name the component whose file is wrong and the kind of fault, or answer `"none"`.

        Each new wrong answer gets a stronger hint.
        """
        if (component, kind) != ("none", "none"):
            if component not in COMPONENTS:
                raise ValueError(f'name a component of {COMPONENTS}, or answer "none" alone')
            if kind not in KINDS:
                raise ValueError(f"name a kind too, one of {KINDS}")
        plan = plan_of(self.seed)
        if (component, kind) == (plan.fault.component, plan.fault.kind):
            return Reply(True, _explanation(plan), plan.fault.chapter)
        self._misses.add((component, kind))
        hints = _hints(plan)
        level = min(len(self._misses), len(hints))
        text = f"Not yet. Hint {level} of {len(hints)}: {hints[level - 1]}"
        return Reply(False, textwrap.fill(text, 88))

    def _fill_folder(self) -> None:
        mark = self.folder / "seed.txt"
        if mark.is_file() and mark.read_text().strip() == str(self.seed):
            return
        if self.folder.exists() and (self.folder.is_file() or any(self.folder.iterdir())):
            raise ValueError(f"{self.folder} holds something else; choose a new or empty folder")
        fault, place, rewrites = plan_of(self.seed)
        write_stack(self.folder, [*rewrites, *([(fault.component, place)] if place else [])])
        write_checkpoint(self.checkpoint, self.seed)
        mark.write_text(f"{self.seed}\n")


def _hints(plan: Plan) -> tuple[str, str, str]:
    """A method, which is the same for all seeds; then an experiment; then a place."""
    if plan.place is None:
        return FIRST_HINT, plan.fault.hint, "Not every stack has a fault."
    return FIRST_HINT, plan.fault.hint, f"Read {FILES[plan.fault.component]} beside that result."


def _explanation(plan: Plan) -> str:
    lines = [textwrap.fill(f"Right. {plan.fault.explanation}", 88)]
    if plan.place:
        lines += [
            f"{FILES[plan.fault.component]} has: {plan.place.new.strip()}",
            f"It should have: {plan.place.old.strip()}",
        ]
    return "\n".join([*lines, f"The chapter to read: notebooks/{plan.fault.chapter}.ipynb"])
