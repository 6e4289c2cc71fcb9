"""The commands' exit statuses, which are pytest's."""

FINE, FAILED, INTERRUPTED, INTERNAL_ERROR, WRONG_USAGE, NOTHING_RAN = range(6)
