"""What a GPU can do, and how much of its memory this process may use."""

import torch

GIB = 2**30
AMPERE = (8, 0)  # the first cards with bfloat16, and the oldest that Triton supports


def too_old(device: torch.device | None = None) -> str | None:
    """For a card from before Ampere, the words for what it is not. None for any other."""
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= AMPERE:
        return None
    this = f"{torch.cuda.get_device_name(device)} has {major}.{minor}"
    return f"a GPU with bfloat16, of compute capability 8.0 or more ({this})"


def is_hopper(device: torch.device | None = None) -> bool:
    """Whether a card is of the H100's generation, some of whose instructions no other has."""
    return torch.cuda.get_device_capability(device)[0] == 9


def capacity() -> int:
    """The card's bytes, or fewer if PyTorch's allocator has been capped."""
    total = torch.cuda.get_device_properties().total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction())


def available() -> int:
    """The bytes that new tensors can still take, given the cap and the card's other users."""
    free, _ = torch.cuda.mem_get_info()
    return min(capacity(), free + torch.cuda.memory_reserved()) - torch.cuda.memory_allocated()
