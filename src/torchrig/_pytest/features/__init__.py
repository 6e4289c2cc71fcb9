"""The features: what a flag switches on, and the runner does not need.

Each has a folder here, whose `__init__.py` declares it. `_pytest/hooks.py` says what it can do.
"""

# The order counts where hooks nest. Reruns under other seeds end before a baseline judges their
# failures, and both before the tests that were left out are looked at again.
NAMES = (
    "coverage",
    "sanitize",
    "leaks",
    "changed",
    "against",
    "blame",
    "tolerances",
    "seeds",
    "traces",
)
