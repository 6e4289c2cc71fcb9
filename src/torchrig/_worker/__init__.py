"""`Worker` and `@isolated`: calling functions in a disposable process."""
