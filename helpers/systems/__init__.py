"""One folder for each system under study: its oracles, fixed kernels, adapters and samples."""
