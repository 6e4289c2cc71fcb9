"""The controller's side of `--leaks`."""
