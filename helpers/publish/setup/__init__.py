"""Set up a machine or a new case: the doctor, the CUDA packages and the template."""
