"""Counts and traces, from torch's profiler and compilers."""
