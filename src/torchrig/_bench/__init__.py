"""Benchmarks: cases, timing, statistics, and the operator_benchmark adapter."""
