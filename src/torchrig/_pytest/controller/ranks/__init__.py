"""The controller's part in a distributed test."""
