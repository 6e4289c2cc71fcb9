"""The tensor memory that a case holds, and what it gains with each call.

Counting slows the allocator, so it is done in a process that times nothing.
"""

import gc
from collections import Counter
from functools import partial

from torchrig._bench.child.workloads import Prepared
from torchrig._probes.imports import after_import
from torchrig._probes.leaks import census, growth
from torchrig._records.leaks import EVERYWHERE

_take_census = partial(census.Census, EVERYWHERE)


def _alive() -> Counter[str]:
    """Leave out what only the driver sees, since a context and its kernels are there."""
    found = _take_census()
    return found.totals() - found.driver


class Scales:
    """Make it before the set-up. What is older than it is not counted."""

    def __init__(self) -> None:
        after_import("torch", census.cpu_counter)
        gc.freeze()
        self._last = _alive()

    def change(self) -> int:
        """Return the bytes gained since the last time, on all devices."""
        before = self._last
        self._last = _alive()
        return self._last.total() - before.total()


def gain(prepared: Prepared) -> int:
    """Return the bytes that each call keeps. A cache that is seen to fill up gains none."""

    def call() -> None:
        with prepared.round():
            prepared.call()

    repeats = growth.Repeats(call)
    check = growth.repeat(repeats, _take_census, is_patient=True)
    if check.verdict == "leaked":
        check = growth.outlast(check, repeats, _take_census)
    return -(-sum(check.bytes.values()) // repeats.period) if check.verdict == "leaked" else 0
