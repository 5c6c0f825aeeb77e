"""Train SpecForge's draft model with SpecForge's loss, against a small target made on the spot.

The text is the language reference that comes with Python, and a token is a byte. So nothing is
downloaded, and nothing here says how good a real draft would be.
"""

import warnings
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from helpers.systems.eagle3.attention import Eagle3Attention
from helpers.systems.eagle3.swap import swap_attention

BYTES = 256
DECAY = 0.8  # as in SpecForge's trainer, each unrolled step counts this much of the one before
WARM_UP = 0.1  # of the updates


@dataclass(frozen=True)
class Recipe:
    """The sizes of the models and batches. A sequence has from a quarter of `length` to all."""

    device: str
    heads: int = 4
    head_dim: int = 64
    layers: int = 4
    batch: int = 8
    length: int = 512
    unrolled: int = 7
    rate: float = 2e-3

    def config(self, layers: int) -> Any:
        width = self.heads * self.head_dim
        settings: dict[str, Any] = {
            **{"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers},
            **{"num_attention_heads": self.heads, "num_key_value_heads": self.heads // 2},
            **{"vocab_size": BYTES, "draft_vocab_size": BYTES},
        }
        return LlamaConfig(**settings, max_position_embeddings=self.length + self.unrolled)

    def batches(self, seed: int) -> Iterator[tuple[Int[Tensor, "batch length"], Tensor]]:
        """Tokens and their mask, without end."""
        text = torch.tensor(list("\n".join(dict.fromkeys(topics.values())).encode()))
        random, index = torch.Generator().manual_seed(seed), torch.arange(self.length)
        while True:
            starts = torch.randint(len(text) - self.length, (self.batch, 1), generator=random)
            ends = torch.randint(self.length // 4, self.length, (self.batch, 1), generator=random)
            mask = (index <= ends).long()
            yield (text[starts + index] * mask).to(self.device), mask.to(self.device)

    def precision(self) -> torch.autocast:
        """Products are in bfloat16 on a GPU. Weights are in float32 everywhere."""
        return torch.autocast(self.device, torch.bfloat16, enabled=self.device != "cpu")


def train_target(recipe: Recipe, updates: int, seed: int = 0) -> tuple[Any, list[float]]:
    """A small Llama that has learnt the text for so many updates, and its loss at each."""
    torch.manual_seed(seed)
    target: Any = LlamaForCausalLM(recipe.config(recipe.layers))

    def losses() -> Iterator[Tensor]:
        for tokens, mask in recipe.batches(seed):
            with recipe.precision():  # causal, so padding on the right needs no mask
                loss = target(tokens, labels=tokens.where(mask == 1, -100)).loss
            yield loss

    curve = _descend(target.to(recipe.device), losses(), updates, recipe.rate)
    return target.eval().requires_grad_(False), curve


def train_draft(
    recipe: Recipe, target: Any, updates: int, kind: type[Eagle3Attention] | None, seed: int = 0
) -> list[float]:
    """The loss at each update, for each real token. A seed fixes the first weights and the batches.

    `kind` is the attention to swap in. None keeps SpecForge's plain back end.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns about optional packages
        from specforge.algorithms.eagle3.model import OnlineEagle3Model
        from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    torch.manual_seed(seed)
    draft = LlamaForCausalLMEagle3(recipe.config(layers=1)).to(recipe.device)
    draft.embed_tokens = deepcopy(target.get_input_embeddings())  # frozen, as in SpecForge
    trainer = OnlineEagle3Model(draft, length=recipe.unrolled)
    if kind is not None:
        swap_attention(trainer, kind)

    def losses() -> Iterator[Tensor]:
        for tokens, mask in recipe.batches(seed + 1):
            with recipe.precision():
                by_step, *_ = trainer(**_lesson(target, tokens, mask))
            total = torch.stack([DECAY**step * loss for step, loss in enumerate(by_step)]).sum()
            yield total / mask.float().mean()  # SpecForge's mean counts the padding

    with torch.compiler.set_stance("force_eager"):  # compiling would outlast the training
        return _descend(trainer, losses(), updates, recipe.rate)


def _lesson(target: Any, tokens: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """From the target's state at one token, and the next token, predict what it says after that."""
    said = target(tokens, output_hidden_states=True)
    states = said.hidden_states[:-1]  # the last has been through the final norm
    low_middle_high = states[1], states[len(states) // 2], states[-1]
    return {
        "hidden_states": torch.cat(low_middle_high, dim=-1),
        "attention_mask": mask,
        "input_ids": F.pad(tokens[:, 1:], (0, 1)),
        "target": F.pad(said.logits[:, 1:], (0, 0, 0, 1)),
        "loss_mask": F.pad(mask[:, 1:], (0, 1))[..., None],
    }


def _descend(model: nn.Module, losses: Iterator[Tensor], updates: int, rate: float) -> list[float]:
    """AdamW, at a rate that rises to `rate` and then falls in a straight line."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser, curve = torch.optim.AdamW(weights), []
    for done, loss in enumerate(islice(losses, updates)):
        share = min((done + 1) / (WARM_UP * updates), 1 - done / updates)
        optimiser.param_groups[0]["lr"] = rate * share
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        curve.append(loss.item())
    return curve
