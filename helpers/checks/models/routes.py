"""A path with everything that it needs, ready to be run or to be written out."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from helpers.checks.models import paths
from helpers.checks.models.lengths import Sample
from helpers.checks.models.paths import Logits
from helpers.numerics.snapshot import Snapshot

ONE_STEP = (paths.prefilled_in_chunks, paths.after_a_prefix, paths.in_chunks_after_a_prefix)
EACH_STEP = (paths.generated, paths.generated_in_a_batch, paths.with_a_static_cache)
LEFT_PADDED = (paths.left_padded, paths.left_padded_no_cache)  # with position_ids, if it takes any
PACKED = (paths.packed, paths.packed_without_cache, paths.packed_with_boundaries)


class Candidate(NamedTuple):
    """The model under check, and what the paths must know of it.

    Attributes:
        model: What is called. It may be a wrapper.
        inner: The transformers model inside it.
        positions: Whether it takes `position_ids`.
    """

    model: Any
    inner: Any
    snapshot: Snapshot
    pad: int
    positions: bool


class Route(NamedTuple):
    """A path on a sample, under the model's own attention implementation or another."""

    candidate: Candidate
    path: Callable[..., Logits]
    sample: Sample
    attention: str | None = None

    def arguments(self) -> dict[str, Any]:
        """Those that the path names, apart from the model."""
        facts = {"pad": self.candidate.pad, "positions": self.candidate.positions}
        known = self.sample._asdict() | {"ids": self.sample.ids} | facts
        return {n: known[n] for n in inspect.signature(self.path).parameters if n in known}

    def __call__(self) -> Logits:
        """Each run starts from the model's first state, so that a new process can repeat it."""
        self.candidate.snapshot.restore()
        if self.attention:
            self.candidate.inner.set_attn_implementation(self.attention)
            if attention_of(self.candidate.inner) != self.attention:
                raise NotImplementedError("it cannot change its attention once it is built")
        return self.path(self.candidate.model, **self.arguments()).clone()

    @property
    def rows(self) -> int:
        """How many tokens' logits are due. `generate` gives none for most of its prompt."""
        if self.path in ONE_STEP:
            return 1
        return len(self.sample.rest) + 1 if self.path in EACH_STEP else len(self.sample.ids)

    def on(self, sample: Sample) -> "Route":
        return self._replace(sample=sample)


def attention_of(model: Any) -> str:
    return str(model.config.get_text_config(decoder=True)._attn_implementation)
