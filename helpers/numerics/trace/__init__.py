"""A trace: the inputs and outputs of every module in one run, in memory or in a file."""
