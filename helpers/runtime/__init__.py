"""What every tool needs of the machine: processes, files, the GPU, errors and text."""
