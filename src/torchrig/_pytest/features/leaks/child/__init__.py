"""The workers' side of `--leaks`."""
