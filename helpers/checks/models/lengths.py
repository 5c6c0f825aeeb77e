"""Choose sequences whose lengths cross a model's own windows and chunks."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from helpers.checks.models.paths import Ids

# Settings that count tokens, and at which a model starts to do something else.
SPANS = (
    *("sliding_window", "sliding_window_size", "window_size", "attention_window_size"),
    *("local_attention", "keep_window_size", "attention_chunk_size", "chunk_size"),
    *("mamba_chunk_size", "local_attn_chunk_length", "lsh_attn_chunk_length", "block_size"),
    *("index_topk", "index_block_size", "indexer_budget", "compress_rates", "floor_scale"),
)
LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
STEPS = 9  # tokens that are decoded one at a time
MOST_OTHERS = 67
FEW = 3  # padding, where the model has no room for more
# The last crosses 64 and 128, where kernels cut their work without a setting that says so.
USUAL = ((5, 1), (14, 5), (133, 66))


class Sample(NamedTuple):
    """A sequence in two parts, and other tokens to set beside it."""

    prompt: Ids
    rest: Ids
    other: Ids

    @property
    def ids(self) -> Ids:
        return torch.cat([self.prompt, self.rest])

    def with_few_steps(self) -> "Sample":
        cut = max(len(self.prompt), len(self.ids) - STEPS)
        return Sample(self.ids[:cut], self.ids[cut:], self.other)


class Plan(NamedTuple):
    """The samples, shortest first, the spans that they cross, and why any other is left out."""

    samples: list[Sample]
    crossed: list[str]
    missed: dict[str, str]


def plan_for(config: Any, ordinary: Ids, longest: int, seed: int) -> Plan:
    """Tokens are drawn from `ordinary`. No sequence is longer than `longest`."""
    room = _room(config)
    most = min(longest, room - FEW)
    sizes = {(min(length, most), min(cut, most // 2)) for length, cut in USUAL}
    crossed, missed = [], {}
    for name, span in spans_of(config):
        if span + FEW <= most:
            crossed.append(f"{name} of {span:,}")
            sizes.add((min(span + 6, most), max(1, span - 3)))  # decoding crosses it
            if span >= STEPS - 1 and 2 * span + 5 <= most:  # and so does each of two pieces
                sizes.add((2 * span + 5, span + 2))
        elif span + FEW <= room - FEW:
            missed[name] = f"no sequence went past {span:,} tokens: raise longest, or check it tiny"
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for length, cut in sorted(sizes):
        others = min(length - cut, room - length, MOST_OTHERS)
        picks = torch.randint(len(ordinary), (length + others,), generator=generator)
        samples.append(Sample(*ordinary[picks].split([cut, length - cut, others])))
    return Plan(samples, crossed, missed)


def spans_of(config: Any) -> Iterator[tuple[str, int]]:
    settings = config.to_dict()
    for name in SPANS:
        value = settings.get(name)
        values = list(value.values()) if isinstance(value, Mapping) else value
        for span in dict.fromkeys(values if isinstance(values, list) else [values]):
            if isinstance(span, int) and span > 1:
                yield name, span


def ordinary_tokens(vocabulary: int, *configs: Any) -> Ids:
    """Every id but those with a meaning, such as padding, an image or the end of the text."""
    special: set[Any] = set()
    for settings in (config.to_dict() for config in configs if config is not None):
        for name, value in settings.items():
            if is_token_id(name):
                special.update(value if isinstance(value, list | tuple) else [value])
    ids = torch.tensor([token for token in range(vocabulary) if token not in special])
    if len(ids) < 2:
        raise ValueError(f"a vocabulary of {vocabulary} has fewer than two ordinary tokens")
    return ids


def is_token_id(name: str) -> bool:
    markers = ("bos_index", "eos_index", "pad_index", "unk_index", "mask_index")
    return name.endswith(("_token_id", "_token_index")) or name in markers


def _room(config: Any) -> int:
    """Past this length a model has no positions, or is meant to rescale those that it has."""
    settings = config.to_dict()
    limits = [getattr(config, name, None) for name in LIMITS]
    rope = settings.get("rope_parameters") or {}
    for one in (rope, *rope.values()):
        if isinstance(one, Mapping) and one.get("rope_type") == "longrope":
            name = "original_max_position_embeddings"
            limits += [one.get(name), settings.get(name)]
    room = min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=1 << 30)
    if room < 8:
        raise ValueError(f"the model has only {room} positions, and 8 are needed")
    return room - 2  # some models keep two positions for padding
