"""The part of `--sanitize` that runs in the controller."""
