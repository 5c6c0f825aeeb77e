"""Make every width, window and count of a configuration small, and keep how they fit together."""

import re
from collections.abc import Mapping
from typing import Any

from helpers.checks.models.layers import Settings, with_few_layers
from helpers.checks.models.lengths import LIMITS, SPANS, is_token_id

HIDDEN, HEADS, HEAD, VOCABULARY, SPAN, EXPERTS, POSITIONS = 64, 4, 16, 256, 8, 8, 256

# The first pattern that matches a whole name gives the setting its new value.
EXACTLY = {
    r"(swa_|conf_|num_)?(num_)?((de|en)coder_)?attention_heads(_per_layer)?": HEADS,
    r"n_heads?|num_heads|linear_num_(value_)?heads": HEADS,
    r"index(er)?_n_heads": 32,  # with few, many keys would tie at a score of exactly 0
    r"qk_rope_head_dim|rotary_dim": HEAD // 2,
    r"qk_head_dim": HEAD + HEAD // 2,
    r"(qk_nope_|v_|swa_|index_|indexer_|global_|linear_(key_|value_)?)?head_dim": HEAD,
    r"d_head|dim_head|kv_channels|attention_head_size|query_pre_attn_scalar": HEAD,
    r"hidden_size|d_model|n_embd|emb_dim|(in|out)put_embedding_size|embedding_(size|dim)": HIDDEN,
    r"word_embed_proj_dim|lru_width|ple_embed_dim|hidden_size_global": HIDDEN,
    r"(out|backbone)_hidden_size|projector_(in|out)put_dim|(shape|pronunciation)_embed_dim": HIDDEN,
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
}
AT_MOST = {
    r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|d_inner|n_inner|dff|dim_ff": HIDDEN,
    r"feed_forward_size|mlp_dim|router_hidden_size|moe_latent_size|block_ff_dim": HIDDEN,
    r".*_(lora_)?rank|hc_lowrank|.*state_size|mamba_d_state|hidden_size_per_layer_input": HEAD,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": EXPERTS,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|n_group|num_expert_group": 2,
    r"(mamba_)?n_?groups|o_groups|index_topk_blocks|H_cycles|L_cycles": 2,
    r"topk_group": 1,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab|shape_vocab_size": VOCABULARY,
    r"split_ngram_parts|num_centroids|centroid_intermediate_top_k": 4,
    r"block_multiple_of|ffn_round_up_to_multiple_of": HEAD,
    "|".join(SPANS): SPAN,
}
KV_HEADS = r"(swa_)?num_(global_)?key_value_heads|num_kv_heads|kv_n_heads|num_query_groups"
HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
# For each way of naming a Mamba-2 layer's settings: its heads, and the width of one.
MAMBA_HEADS = {
    "mamba_n_heads": "mamba_d_head",
    "mamba_num_heads": "mamba_head_dim",
    "n_mamba_heads": "mamba_headdim",
    "num_heads": "head_dim",
}
DROPPED = (
    *("quantization_config", "auto_map", "dtype", "suppress_tokens", "begin_suppress_tokens"),
    *("_name_or_path", "output_attentions", "attention_hidden_size", "attention_head_dim"),
)
CAP = 4.0  # a soft cap of 50 would hardly touch a tiny model's scores


def small_settings(settings: Settings, heads: int = 0) -> Settings:
    """The settings of `config.to_dict()`, shrunk. A sub-configuration is shrunk too."""
    heads = next((settings[name] for name in HEAD_COUNTS if settings.get(name)), heads)
    settings = {k: v for k, v in with_few_layers(settings).items() if k not in DROPPED}
    new = {name: _small(name, value, heads) for name, value in settings.items()}
    if "is_decoder" in new:
        new["is_decoder"] = True
    if not new.get("rope_parameters"):  # then there may be a table, or a stored mask
        limits = (name for name in (*LIMITS, "n_positions", "n_ctx") if new.get(name))
        new |= {name: min(new[name], POSITIONS) for name in limits}
    return new | _mamba(new) | _rotary(settings, new)


def _small(name: str, value: Any, heads: int) -> Any:
    if name == "axial_pos_embds_dim":
        return [HIDDEN // 2] * 2
    if name == "qk_dim_factor":  # xLSTM's cache rounds this width up to 64, and its layers do not
        return 1.0
    if name == "attn_logit_softcapping" and value:
        return min(value, CAP)
    if isinstance(value, list):
        return [_small(name, item, heads) for item in value]
    if isinstance(value, Mapping) and name == "compress_rates":
        return {kind: min(rate, SPAN) for kind, rate in value.items()}
    if isinstance(value, Mapping) and name == "per_layer_config":
        return {i: {k: _small(k, v, heads) for k, v in one.items()} for i, one in value.items()}
    if isinstance(value, Mapping) and name.endswith(("_config", "coder")):
        return small_settings(dict(value), heads)
    if isinstance(value, bool) or not isinstance(value, int) or value <= 0:
        return value
    if is_token_id(str(name)):  # ids that were equal stay equal
        return value if value < VOCABULARY else VOCABULARY // 2 + value % (VOCABULARY // 2 - 1)
    if re.fullmatch(KV_HEADS, name):
        return HEADS if value == heads else min(value, 2)
    if name == "linear_num_key_heads":
        return 2
    exact = (new for pattern, new in EXACTLY.items() if re.fullmatch(pattern, name))
    capped = (min(value, new) for pattern, new in AT_MOST.items() if re.fullmatch(pattern, name))
    return next(exact, None) or next(capped, value)


def _mamba(new: Settings) -> Settings:
    """The heads must fill the expanded width."""
    expand = new.get("mamba_expand") or new.get("expand")
    if not expand:
        return {}
    inner = int(expand * HIDDEN)
    found = {"mamba_d_ssm": inner} if new.get("mamba_d_ssm") else {}
    if "time_step_rank" in new and "intermediate_size" in new:
        found["intermediate_size"] = inner
    for count, width in MAMBA_HEADS.items():
        if count in new and width in new:
            return found | {count: HEADS, width: inner // HEADS}
    return found


def _rotary(old: Settings, new: Settings) -> Settings:
    """Lists that have an entry for each rotary frequency."""
    if new.get("qk_rope_head_dim") and old.get("head_dim") == old["qk_rope_head_dim"]:
        return {"head_dim": new["qk_rope_head_dim"]}
    rope = new.get("rope_parameters")
    return {"rope_parameters": _fewer_frequencies(rope)} if rope else {}


def _fewer_frequencies(rope: Settings) -> Settings:
    rope = {k: _fewer_frequencies(v) if isinstance(v, dict) else v for k, v in rope.items()}
    pairs = int(HEAD * (rope.get("partial_rotary_factor") or 1)) // 2
    for name in {"short_factor", "long_factor"} & rope.keys():
        rope[name] = rope[name][:pairs]
    if sections := rope.get("mrope_section"):
        rope["mrope_section"] = [len(range(i, pairs, len(sections))) for i in range(len(sections))]
    return rope
