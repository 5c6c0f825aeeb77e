"""What a GPU can do, and how much of its memory this process may use."""

import torch

GIB = 2**30
AMPERE = (8, 0)  # the first GPUs with bfloat16, and the oldest that Triton supports


def too_old(device: torch.device | None = None) -> str | None:
    """Return what a GPU from before Ampere lacks, in words, or None for any other."""
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= AMPERE:
        return None
    this = f"{torch.cuda.get_device_name(device)} has {major}.{minor}"
    return f"a GPU with bfloat16, of compute capability 8.0 or more ({this})"


def is_hopper(device: torch.device | None = None) -> bool:
    """Return whether a GPU is of the H100's generation, which has instructions of its own."""
    return torch.cuda.get_device_capability(device)[0] == 9


def capacity() -> int:
    """Return the GPU's bytes, or fewer if PyTorch's allocator has been capped."""
    total = torch.cuda.get_device_properties().total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction())


def available() -> int:
    """Return the bytes that new tensors can still take, given the cap and the GPU's other users."""
    free, _ = torch.cuda.mem_get_info()
    return min(capacity(), free + torch.cuda.memory_reserved()) - torch.cuda.memory_allocated()
