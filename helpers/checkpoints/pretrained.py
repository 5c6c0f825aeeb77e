"""Public models for the chapters, loaded without progress bars and without remote code."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging


def pretrained(name: str, **options: Any) -> Any:
    """A causal language model from a folder or the hub, in evaluation mode."""
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    options |= {"use_safetensors": True, "trust_remote_code": False}
    return AutoModelForCausalLM.from_pretrained(name, **options).eval()


def tokenizer_of(name: str) -> Any:
    """The tokenizer that goes with `pretrained(name)`."""
    logging.set_verbosity_error()
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
