"""Benchmarks. The files here are shared by the controller and its children."""
