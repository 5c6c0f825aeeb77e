"""Build the site from the notebooks and their records."""
