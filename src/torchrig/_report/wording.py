"""The words that a record stores, as they read in a sentence."""

from torchrig._records.units import counted

_VERBS = {
    "ok": "ran",
    "flaky": "passed only on a retry",
    "error": "had an error",
    "timeout": "timed out",
    "out-of-memory": "ran out of memory",
    "xfailed": "failed as expected",
    "xpassed": "passed unexpectedly",
    "not-run": "did not run",
}
_IN_TOTALS = {"timeout": "timed out", "out-of-memory": "out of memory", "not-run": "not run"}


def verb(outcome: str) -> str:
    """Return what a test or a case with this outcome did, in words that suit one or many."""
    return _VERBS.get(outcome, outcome)


def tally(number: int, outcome: str) -> str:
    """Count an outcome as pytest's last line does, such as "2 passed" or "2 errors"."""
    if outcome == "error":
        return counted(number, "error")
    return f"{number} {_IN_TOTALS.get(outcome, outcome)}"


def ranked(superlative: str, number: int) -> str:
    """Head a list of tests, as "Slowest test" or "Slowest 5 tests"."""
    return f"{superlative} test" if number == 1 else f"{superlative} {number} tests"
