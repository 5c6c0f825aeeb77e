"""Public models for the chapters, loaded without progress bars and without remote code."""

from typing import Any

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer
from transformers.utils import cached_file, logging


def pretrained(name: str, **options: Any) -> Any:
    """Load a causal language model from a folder or the hub, in evaluation mode."""
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    options |= {"use_safetensors": True, "trust_remote_code": False}
    return AutoModelForCausalLM.from_pretrained(name, **options).eval()


def tokenizer_of(name: str) -> Any:
    """Load the tokenizer that goes with `pretrained(name)`.

    Many models borrow the class `GPT2Tokenizer`, which splits text by GPT-2's rule whatever their
    `tokenizer.json` says. They get their file's rule back. Any other class is left alone, since
    it may know better than the file: T5's follows SentencePiece, where its file does not.
    """
    logging.set_verbosity_error()
    tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if type(tokenizer) is GPT2Tokenizer and (saved := _saved_tokenizer(name)):
        backend = tokenizer.backend_tokenizer
        backend.normalizer = saved.normalizer
        # GPT-2's own rule stays as the class built it, with the config's `add_prefix_space`.
        if not (isinstance(saved.pre_tokenizer, ByteLevel) and saved.pre_tokenizer.use_regex):
            backend.pre_tokenizer = saved.pre_tokenizer
    return tokenizer


def _saved_tokenizer(name: str) -> Tokenizer | None:
    """Return what `tokenizer.json` describes. An older checkpoint has no such file."""
    path = cached_file(name, "tokenizer.json", _raise_exceptions_for_missing_entries=False)
    return Tokenizer.from_file(path) if path else None
