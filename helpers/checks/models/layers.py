"""Cut a configuration down to one layer of each kind."""

from typing import Any

Settings = dict[str, Any]

COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
OTHER_COUNTS = (
    *("encoder_layers", "num_decoder_layers", "num_encoder_layers", "num_blocks", "depth"),
    *("num_global_layers", "conf_num_hidden_layers"),
)
# Lists of layers' numbers; counts of the first layers, which are of another kind; and periods.
NUMBERS = (
    *("attn_layer_indices", "full_attn_idxs", "hybrid_layer_ids", "moe_layers", "mlp_only_layers"),
    *("cross_attention_layers", "local_layer_ids", "global_attn_indexes"),
)
FIRST = ("first_k_dense_replace", "num_dense_layers", "max_window_layers", "moe_layer_start_index")
PERIODS = {"attn_layer_period": 2, "attn_layer_offset": 1, "global_attn_every_n_layers": 2}
PERIODS |= {"sliding_window_pattern": 2, "_sliding_window_pattern": 2}
LAST, BY_NUMBER = "num_kv_shared_layers", "per_layer_config"
FEWEST, MOST = 2, 8


def with_few_layers(settings: Settings) -> Settings:
    counts = [name for name in COUNTS if settings.get(name)]
    kinds = settings.get("layers_block_type") or settings.get("attn_layers") or []
    total = settings[counts[0]] if counts else len(kinds)
    lists = [name for name, value in settings.items() if _one_each(name, value, total)]
    kept = _one_of_each_kind(settings, lists, total)
    new = settings | {name: [settings[name][i] for i in kept] for name in lists}
    new |= dict.fromkeys(counts, len(kept))
    for name, value in settings.items():
        if name in NUMBERS and value:
            new[name] = [place for place, layer in enumerate(kept) if layer in value]
        elif name == BY_NUMBER and value:
            new[name] = {kept.index(int(i)): v for i, v in value.items() if int(i) in kept}
        elif not isinstance(value, int):
            continue
        elif name in FIRST:
            new[name] = sum(layer < value for layer in kept)
        elif name == LAST:
            new[name] = sum(layer >= total - value for layer in kept)
        elif name in PERIODS or name in OTHER_COUNTS:
            new[name] = min(value, PERIODS.get(name, FEWEST))
    if new.get("ple_layer_ids"):  # counted from 1
        new["ple_layer_ids"] = [1]
    if "num_layers_per_stack" in new:  # its configuration works the total out from this
        new["num_layers_per_stack"] = None
    if new.get("block_types"):  # a pattern that repeats
        new["block_types"] = list(dict.fromkeys(new["block_types"]))
    if "moe_layer_end_index" in new:
        new["moe_layer_end_index"] = len(kept) - 1
    if "attention_types" in new:  # GPT-Neo states its layers twice
        new["attention_types"] = [[new["attention_layers"], 1]]
    return new


def _one_each(name: str, value: Any, total: int) -> bool:
    named = "layer" in name or name.endswith(("_types", "_pattern", "intermediate_size", "ratios"))
    return named and name not in NUMBERS and isinstance(value, list) and len(value) == total


def _one_of_each_kind(settings: Settings, lists: list[str], total: int) -> list[int]:
    first_of: dict[str, int] = {}
    for layer in range(total):
        kind = [settings[name][layer] for name in lists]
        kind += [layer in settings[name] for name in NUMBERS if settings.get(name)]
        kind += [layer < settings[name] for name in FIRST[:2] + FIRST[3:] if settings.get(name)]
        kind += [layer >= total - (settings.get(LAST) or 0)]
        # Hybrid layers share their weights, which takes two.
        again = "hybrid" in kind and repr([*kind, False]) in first_of
        first_of.setdefault(repr([*kind, again]), layer)
    kept = list(first_of.values())[:MOST]
    spare = [layer for layer in range(total) if layer not in kept]
    return sorted(kept + spare[: max(0, FEWEST - len(kept))])
