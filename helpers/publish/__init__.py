"""Running notebooks, keeping their records and building the site."""
