"""Find the transformers configuration that a name stands for, and know its settings."""

import copy
import difflib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from helpers.checkpoints.hub import is_hub_id
from helpers.checkpoints.loader import quiet
from helpers.runtime.errors import InputError
from helpers.runtime.text import in_short

ConfigSource = str | os.PathLike[str] | PreTrainedConfig

ARCHITECTURES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_BYTES = 50_000_000  # of a configuration

# Settings that count tokens, and at which a model starts to do something else.
SPANS = (
    *("sliding_window", "sliding_window_size", "window_size", "attention_window_size"),
    *("local_attention", "keep_window_size", "attention_chunk_size", "chunk_size"),
    *("mamba_chunk_size", "local_attn_chunk_length", "lsh_attn_chunk_length", "block_size"),
    *("index_topk", "index_block_size", "indexer_budget", "compress_rates", "floor_scale"),
)
LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")

_SECTIONED = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [22, 22, 20]}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
# Where a class's defaults are no working model, or leave out the layers that it is known for.
DEFAULTS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONED}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
}


def config_of(source: ConfigSource) -> PreTrainedConfig:
    """Return the configuration of a file or folder, or else of an architecture or a hub id."""
    if isinstance(source, PreTrainedConfig):
        return source
    name = os.fspath(source)
    if not is_architecture(name):
        _require_file(name)
    try:
        with quiet():
            if is_architecture(name):
                return AutoConfig.for_model(name, **copy.deepcopy(DEFAULTS.get(name, {})))
            return _read(name)
    except Exception as error:
        if "trust_remote_code" in str(error):
            advice = "load it yourself, if you trust it, and pass the model to check_model"
            raise InputError(
                f"{name}: needs code of its own, which is not run; {advice}"
            ) from error
        close = difflib.get_close_matches(name, ARCHITECTURES) if "/" not in name else []
        hint = f" Architectures with a similar name: {', '.join(close)}" if close else ""
        raise InputError(f"{name}: no configuration was read: {in_short(error)}{hint}") from error


def is_architecture(name: str) -> bool:
    """Return whether the name is an architecture's, and no local model's."""
    return name in ARCHITECTURES and not Path(name, "config.json").exists()


def is_token_id(name: str) -> bool:
    """Return whether a setting of this name holds the id of a special token."""
    markers = ("bos_index", "eos_index", "pad_index", "unk_index", "mask_index")
    return name.endswith(("_token_id", "_token_index")) or name in markers


def attention_of(model: Any) -> str:
    """Return the name of the attention implementation that a model's decoder is set to."""
    return str(model.config.get_text_config(decoder=True)._attn_implementation)


def _read(name: str) -> PreTrainedConfig:
    """Read a configuration in any encoding of JSON. transformers reads only plain UTF-8."""
    file = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    if file.is_file() and file.stat().st_size > MOST_BYTES:
        raise ValueError(f"it has more than {MOST_BYTES:,} bytes; give the model's folder")
    data = file.read_bytes() if file.is_file() else b""
    if (encoding := json.detect_encoding(data)) == "utf-8":
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(data.decode(encoding), encoding="utf-8")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _require_file(name: str) -> None:
    """Raise for a missing path that cannot be a hub id, so that it is never looked up there."""
    if Path(name).is_dir():
        if not Path(name, "config.json").is_file():
            raise InputError(f"{name}: has no config.json")
    elif not (Path(name).exists() or is_hub_id(name)):
        raise InputError(f"{name}: there is no such folder, and it is no hub id")
