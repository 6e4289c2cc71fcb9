"""Benchmark files that were written for other tools."""
