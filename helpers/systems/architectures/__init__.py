"""What the survey of transformers' architectures found."""
