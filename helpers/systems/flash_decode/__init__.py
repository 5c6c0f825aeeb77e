"""flash-attn's decoder: its split KV cache, and its CUDA graphs."""
