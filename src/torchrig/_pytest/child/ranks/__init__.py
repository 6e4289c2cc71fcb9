"""A worker's part in a distributed test."""
