"""`check_precision`: a loaded model's tensors against those that it was loaded from."""
