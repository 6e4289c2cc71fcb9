"""The children's side of `--changed`."""
