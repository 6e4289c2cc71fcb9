"""Running tests again apart from the run: under other seeds, and on other commits."""
