"""Public models for the chapters, loaded without progress bars and without remote code."""

from typing import Any

from transformers import AutoModelForCausalLM
from transformers.utils import logging


def pretrained(name: str, **options: Any) -> Any:
    """A causal language model from a folder or the hub, in evaluation mode."""
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    options |= {"use_safetensors": True, "trust_remote_code": False}
    return AutoModelForCausalLM.from_pretrained(name, **options).eval()
