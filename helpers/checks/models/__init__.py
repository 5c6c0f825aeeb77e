"""Hold a transformers language model against itself."""
