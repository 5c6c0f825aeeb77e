"""Build and install the CUDA packages that the chapters can use."""
