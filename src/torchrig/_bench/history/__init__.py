"""The history of each case, from the records of many commits."""
