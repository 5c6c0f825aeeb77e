"""NVIDIA's Mamba-2 8B: from its Megatron checkpoint to a running mamba-ssm model."""
