"""The causes of what `check_model` finds in transformers 5.17. They are model-labelled."""

from collections.abc import Collection, Mapping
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
        """Return whether this cause accounts for a finding."""
        named = not self.architectures or architecture in self.architectures.split()
        return named and path in self.paths.split()

    @property
    def has_switch(self) -> bool:
        """Whether the suspect code can be switched off without an edit."""
        return bool(self.settings or self.zeroed)

    def switched_off(self, architecture: str, seed: int = 0) -> Any:
        """Return a tiny model in which the suspect code has no effect."""
        model = tiny_model(architecture, seed, **self.settings)
        for name, weight in model.state_dict().items():
            if self.zeroed and self.zeroed in name:
                torch.nn.init.zeros_(weight)
        return model


PADDED = "left-padding left-padding-no-cache batched-generate"
GENERATING = "generate batched-generate chunked-prefill prefix"
CACHED = f"cache pieces {GENERATING}"
LOOKING_AHEAD = f"causality right-padding left-padding left-padding-no-cache {CACHED}"

# A path that adds something to simpler ones inherits their bugs.
BUILDS_ON = {
    "left-padding-mask-only": {"left-padding"},
    "packing": {"packing-no-cache"},
    "static-cache": {"generate"},
    "chunks-after-prefix": {"prefix", "chunked-prefill"},
}

SHARED_FAULTS = [
    Cause(
        "a cache turns isolation off",
        SHARED,
        "Packed documents are kept apart only if there is no cache, and by default there is one.",
        "",
        "packing",
    ),
    Cause(
        "the prefix is fed twice",
        SHARED,
        "With prefill_chunk_size, generate starts from token 0 whatever the cache holds.",
        "",
        "chunks-after-prefix",
    ),
]

FAULTS = [
    Cause(
        "no mask, so no causality",
        FAULT,
        "A missing mask means “plain causal”, and the layer takes it to mean “see everything”.",
        "doge",
        f"{LOOKING_AHEAD} packing-no-cache attention",
        line="if attention_mask is not None and not isinstance(attention_mask, BlockMask):",
    ),
    Cause(
        "the scan starts from zero",
        FAULT,
        "A step of several tokens ignores the state in the cache.",
        "falcon_mamba jamba mamba zamba",
        "pieces chunked-prefill prefix",
        line='"Initial hidden state" is not supported by the kernel path',
    ),
    Cause(
        "positions start from zero",
        FAULT,
        "Unless the caller gives positions, they ignore the tokens in the cache.",
        "bamba",
        "cache pieces",
        line="torch.arange(hidden_states.shape[1], device=hidden_states.device).unsqueeze(0)",
    ),
    Cause(
        "padding moves positions",
        FAULT,
        "Positions count the padding, as in BART, and we found no notice of it.",
        "marian mbart mvp pegasus plbart trocr whisper",
        PADDED,
        line="self.embed_positions(",
        zeroed="embed_positions",
    ),
    Cause(
        "two ways to count",
        FAULT,
        "The model counts positions from the pad token's id plus one, and generate from zero.",
        "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod",
        GENERATING,
        line="return incremental_indices.long() + padding_idx",
        zeroed="position_embeddings",
    ),
    Cause(
        "a decoder that looks ahead",
        FAULT,
        "The mask lets each token see later ones, though is_decoder is set.",
        "big_bird megatron-bert rembert roformer",
        LOOKING_AHEAD,
        line="attention_mask = create_bidirectional_mask(",
    ),
    Cause(
        "a dropped soft cap",
        FAULT,
        "Eager attention caps its scores, and sdpa takes the same argument and ignores it.",
        "gemma2 vaultgemma",
        "attention",
        line="softcap=self.attn_logit_softcapping",
        settings={"attn_logit_softcapping": None},
    ),
    Cause(
        "a floor on one branch",
        FAULT,
        "The time step has a floor in a step of several tokens, and none in a step of one.",
        "nemotron_h zamba2",
        CACHED,
        line='self.time_step_limit = (config.time_step_min, float("inf"))',
        settings={"time_step_min": 1e-9},
    ),
    Cause(
        "a temperature by slot",
        FAULT,
        "Queries are scaled by their slot, not their position. At real size it takes 8,192 tokens.",
        "llama4 llama4_text",
        PADDED,
        line="torch.floor((positions.float() + 1.0) / self.floor_scale)",
        settings={"attn_temperature_tuning": False},
    ),
    Cause(
        "padding is compressed",
        FAULT,
        "Keys are pooled in windows that are counted from the row's start, padding and all.",
        "deepseek_v4",
        PADDED,
        line="positions * self.compress_rate + first_window_position",
    ),
    Cause(
        "padding is convolved",
        FAULT,
        "The convolution reads the padding's values.",
        "recurrent_gemma",
        PADDED,
        line="x_branch = self.conv_1d(x_branch)[..., :seq_len]",
    ),
    Cause(
        "the mask is swallowed",
        FAULT,
        "The model takes attention_mask among its keywords, and never reads it.",
        "xlstm",
        PADDED,
    ),
    Cause(
        "generate drops inputs",
        FAULT,
        "It drops the mask, and once there is a cache, every new token but the last.",
        "reformer",
        "batched-generate prefix",
        line='kwargs.pop("attention_mask", None)',
    ),
    Cause(
        "the cache is counted twice",
        FAULT,
        "The cache's length is added to positions that already include it, or that are None.",
        "git",
        CACHED,
        line="position_ids = position_ids + past_key_values_length",
    ),
    Cause(
        "shuffled positions",
        FAULT,
        "Which relative position a token gets depends on the sequence's length.",
        "prophetnet",
        "causality right-padding cache generate",
        line="rel_pos_embeddings.permute(0, 2, 1, 4, 3)",
        zeroed="relative_pos",
    ),
    Cause(
        "a bare cached step",
        FAULT,
        "Once there is a cache, a step has no mask, and one position for all its tokens.",
        "prophetnet",
        "batched-generate chunked-prefill",
        line="extended_attention_mask = None",
    ),
    Cause(
        "padding becomes patches",
        FAULT,
        "Padding is grouped into patches, which the global transformer does not mask.",
        "blt",
        "left-padding-no-cache",
        line="global_causal_mask = create_causal_mask(",
    ),
    Cause(
        "no mask is made",
        FAULT,
        "The causal mask is made only if the caller passes a padding mask.",
        "moshi",
        "pieces attention",
        line="if attention_mask is not None:\n            causal_mask = create_causal_mask(",
    ),
    Cause(
        "a norm after RoPE",
        FAULT,
        "Queries and keys are scaled after RoPE, so the slots matter, and not only their distance.",
        "hunyuan_v1_dense hunyuan_v1_moe",
        "left-padding-mask-only",
        line="cos, sin)\n        query_states = self.query_layernorm(query_states)",
    ),
    Cause(
        "the window is at the cache's end",
        FAULT,
        "Local attention takes the query to be the last slot, even of a static cache.",
        "gpt_neo",
        "static-cache",
        line="self.bias[:, :, key_length - query_length : key_length, :key_length]",
        settings={"window_size": 256},
    ),
    Cause(
        "an offset that moves",
        FAULT,
        "The query's offset is the static cache's own counter, which the update then advances.",
        "inkling_text",
        "static-cache",
        line="q_offset = past_key_values.get_query_offset(self.layer_idx)",
    ),
    Cause(
        "no cache can be built",
        FAULT,
        "It crashes unless use_cache=False: the cache needs a layer count that its config lacks.",
        "blt",
        f"repeat batch right-padding left-padding {CACHED} attention",
        line="DynamicCache(config=self.config), DynamicCache(config=self.config)",
    ),
    Cause(
        "chunks with no cache",
        FAULT,
        "Chunked prefill crashes when it reads a cache from an output that has none.",
        "openai-gpt recurrent_gemma xlm",
        "chunked-prefill",
    ),
    Cause(
        "an argument too many",
        FAULT,
        "With a static cache, generate passes the chunked mask an argument that it crashes on.",
        "llama4 llama4_text",
        "static-cache",
        line="create_chunked_causal_mask(",
    ),
    Cause(
        "no static layer",
        FAULT,
        "A static cache crashes with a KeyError on its compressed attention layers.",
        "deepseek_v4",
        "static-cache",
        line="heavily_compressed_attention",
    ),
    Cause(
        "positions are padded wrongly",
        FAULT,
        "Given position_ids, it crashes where it pads the row to a whole number of chunks.",
        "reformer",
        "left-padding left-padding-no-cache packing-no-cache",
        line="padded_position_ids = torch.arange(input_shape[-1], padded_seq_length",
    ),
    Cause(
        "a mask for one token",
        FAULT,
        "A cached step of several tokens crashes on the shape of its mask.",
        "reformer",
        "pieces",
        line="query_key_dots = torch.where(mask, query_key_dots, mask_value)",
    ),
]

ARTEFACTS = [
    Cause(
        "a window that we shrank",
        ARTEFACT,
        "Only the cache keeps to the window. The real window is as long as the model's positions.",
        "moshi",
        f"cache {GENERATING}",
        settings={"sliding_window": 3000},
    ),
    Cause(
        "not causal by default",
        ARTEFACT,
        "Its own switch for causal attention is off, and we set only is_decoder.",
        "xlm",
        "causality",
        settings={"causal": True},
    ),
    Cause(
        "two-way by default",
        ARTEFACT,
        "Its own switch for causal attention is off, and we set only is_decoder.",
        "xlnet",
        "causality cache pieces",
        settings={"attn_type": "uni"},
    ),
    Cause(
        "it fills a blank",
        ARTEFACT,
        "By design, generate appends a blank token and predicts that. Our plain pass does not.",
        "xlm xlnet",
        GENERATING,
        line="_token = torch.",
    ),
    Cause(
        "the prompt is context",
        ARTEFACT,
        "By design, it reads a whole input both ways, and takes all of it again at each step.",
        "cpmant",
        LOOKING_AHEAD,
        line="context = torch.full((batch, seq_length), 1",
    ),
]

LIMITS = [
    Cause(
        "pad on the right",
        LIMIT,
        "Positions count the padding, and the model's page advises padding on the right.",
        "bart bigbird_pegasus blenderbot blenderbot-small prophetnet",
        PADDED,
        zeroed="pos",
    ),
    Cause(
        "absolute positions",
        LIMIT,
        "Without position_ids, absolute positions count the padding.",
        "bert bert-generation biogpt ctrl electra ernie git gpt-sw3 gpt2 gpt_bigcode gpt_neo "
        "megatron-bert openai-gpt rembert roc_bert xglm xlm",
        "left-padding-mask-only",
    ),
    Cause(
        "one token at a time",
        LIMIT,
        "An assertion says that a cached step takes only one token.",
        "prophetnet",
        "pieces prefix",
        line="`use_cache` is only supported for `decoder_input_ids` of length 1",
    ),
    Cause(
        "the mask is unused",
        LIMIT,
        "The model warns that it ignores attention_mask.",
        "rwkv",
        PADDED,
        line="`attention_mask` was passed, but it is unused in this model.",
    ),
    Cause(
        "packing is not promised",
        LIMIT,
        "The collator tells its user to make sure that attention can handle a packed row.",
        "",
        "packing-no-cache",
    ),
]

CAUSES = [*SHARED_FAULTS, *FAULTS, *ARTEFACTS, *LIMITS]


def is_inherited(path: str, wrong: Collection[str]) -> bool:
    """Return whether a simpler path, which this one builds on, is among the `wrong` ones."""
    return not BUILDS_ON.get(path, set()).isdisjoint(wrong)


def cause_of(architecture: str, path: str) -> Cause | None:
    """Return the first cause that explains a finding, or None if none has been investigated."""
    return next((cause for cause in CAUSES if cause.explains(architecture, path)), None)
