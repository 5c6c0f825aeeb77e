"""`check_kernel`: a kernel against a reference, by the experiments that find kernel faults."""
