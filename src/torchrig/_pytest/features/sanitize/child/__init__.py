"""The part of `--sanitize` that runs in the collector and the workers."""
