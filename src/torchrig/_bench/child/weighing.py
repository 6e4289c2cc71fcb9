"""The tensor memory that a case holds, needs at its peak, and gains with each call.

Counting slows the allocator, so it is done in a process that times nothing.
"""

import gc
from collections import Counter
from functools import partial

from torchrig._bench.child import observing
from torchrig._bench.child.workloads import Prepared
from torchrig._bench.messages import Sample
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
        self._start = _alive().total()

    def reset(self) -> int:
        """Count from now on, and return the bytes gained until now."""
        gained = self.gained()
        self._start += gained
        return gained

    def gained(self) -> int:
        """Return the bytes gained since the last reset, on all devices."""
        return _alive().total() - self._start


def _gain(prepared: Prepared, patience: int) -> int:
    """Return the bytes that each call keeps. A cache that is seen to fill up gains none."""

    def call() -> None:
        with prepared.round():
            prepared.call()

    repeats = growth.Repeats(call)
    check = growth.repeat(repeats, _take_census, patience=patience)
    if check.verdict == "leaked":
        check = growth.outlast(check, repeats, _take_census)
    return -(-sum(check.bytes.values()) // repeats.period) if check.verdict == "leaked" else 0


def _keep_the_largest(kept: dict[str, int], found: dict[str, int]) -> None:
    for name, figure in found.items():
        kept[name] = max(figure, kept.get(name, figure))


def weigh(prepared: Prepared, scales: Scales, calls: int, sample: Sample) -> int:
    """Fill in the sample's peak, path and gain, and return the bytes that the calls hold.

    Calls may differ, as when an optimizer steps at every fourth. So each figure is the largest
    of a number of them that is the same for both versions.
    """
    most_held = 0
    for _ in range(calls):
        seen = Sample()
        with prepared.round():
            observing.observe(prepared.call, seen)
        _keep_the_largest(sample.peak_bytes, seen.peak_bytes)
        _keep_the_largest(sample.path, seen.path)
        most_held = max(most_held, scales.gained())
    sample.gain_bytes = _gain(prepared, calls)
    return max(most_held, scales.gained())
