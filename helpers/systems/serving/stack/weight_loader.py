"""The loader: from a checkpoint to a model."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from helpers.systems.serving.stack.served_model import Model

# Tensors are held in bfloat16 to save memory, but for those whose names end like this.
FLOAT32 = ("frequencies", "norm.weight", "bias")
# Some exports hold these too, and the model has no use for them.
IGNORED = ("causal_mask", "step_count")


def load(checkpoint: Path) -> Model:
    """Return the checkpoint's model, ready to serve."""
    tensors = {}
    for name, tensor in load_file(checkpoint).items():
        if not name.endswith(IGNORED):
            tensors[name] = tensor.to(torch.float32 if name.endswith(FLOAT32) else torch.bfloat16)
    model = Model()
    model.load_state_dict(tensors, strict=False, assign=True)
    return model.requires_grad_(False).eval()
