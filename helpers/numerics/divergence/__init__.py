"""`first_divergence`: the first module at which two runs of a model part ways."""
