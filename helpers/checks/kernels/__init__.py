"""`check_kernel`: compare a kernel with a reference, in the experiments that find kernel bugs."""
