"""The controller's side of `--against`, `--bisect` and `--build`."""
