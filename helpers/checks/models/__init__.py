"""Compare a transformers language model's inference paths with its plain forward pass."""
