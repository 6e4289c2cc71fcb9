"""Repeating a failure: the command that is printed for it, and the replay of a record."""
