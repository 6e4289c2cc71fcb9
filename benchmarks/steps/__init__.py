"""The benchmarks that feed docs/figures.md. Each has a `measure` that returns its figures as data.

The defaults of `measure` are the sizes that the page uses. Times are kept round by round.
"""
