"""Mamba-2, as mamba-ssm runs it and as Megatron saves it."""
