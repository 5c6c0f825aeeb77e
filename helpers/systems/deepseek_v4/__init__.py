"""DeepSeek-V4's output projection, in BF16, FP8 and NVFP4."""
