"""One reason why architectures disagree with themselves, and the experiment that tests it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from helpers.checks.models.tiny import tiny_model

FAULT, LIMIT, ARTEFACT = "fault", "documented limit", "our artefact"
SHARED = "shared fault"  # in code that all architectures use


@dataclass(frozen=True)
class Cause:
    """A label for some of `check_model`'s findings.

    Attributes:
        architectures: Their names, with spaces between. Empty for any architecture.
        paths: Likewise, the paths that it spoils.
        line: Text that each architecture's modeling file has, where the cause lies.
        settings: Settings of the configuration that switch the suspect code off.
        zeroed: Part of the names of weights that switch it off when they are zero.
    """

    name: str
    verdict: str
    why: str
    architectures: str
    paths: str
    line: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    zeroed: str = ""

    def explains(self, architecture: str, path: str) -> bool:
        """Whether this finding is one of its own."""
        named = not self.architectures or architecture in self.architectures.split()
        return named and path in self.paths.split()

    @property
    def has_switch(self) -> bool:
        """Whether the suspect code can be switched off without an edit."""
        return bool(self.settings or self.zeroed)

    def switched_off(self, architecture: str, seed: int = 0) -> Any:
        """A tiny model in which the suspect code has no effect."""
        model = tiny_model(architecture, seed, **self.settings)
        for name, weight in model.state_dict().items():
            if self.zeroed and self.zeroed in name:
                torch.nn.init.zeros_(weight)
        return model
