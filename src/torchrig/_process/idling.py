"""Telling a process that is slow from one that has hung, by whether it does any work."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import psutil

from torchrig._process import tree

_LOOKS_IN_A_LIMIT = 100
# A loop that sleeps and polls stays below these, and a download or a compiler does not.
_LEAST_SHARE_OF_A_CORE = 0.02
_LEAST_BYTES_A_SECOND = 20_000


class Work(NamedTuple):
    """What some processes have done since they began."""

    processor_seconds: float = 0.0
    bytes_moved: int = 0


def work_of(pids: Iterable[int]) -> Work:
    """Add up these processes and their descendants, living or reaped."""
    seconds = 0.0
    moved = 0
    for pid in pids:
        for member in tree.family(pid):
            with contextlib.suppress(psutil.Error, AttributeError, OSError):
                times = member.cpu_times()
                seconds += times.user + times.system + times.children_user + times.children_system
                counters = member.io_counters()
                moved += getattr(counters, "read_chars", counters.read_bytes)
                moved += getattr(counters, "write_chars", counters.write_bytes)
    return Work(seconds, moved)


class Allowance:
    """A deadline that is `idle_seconds` after the last sign of work, and at most `longest`."""

    def __init__(self, started: float, idle_seconds: float, longest: float) -> None:
        self._started = started
        self._idle_seconds = idle_seconds
        self._longest = longest
        self._worked_at = started
        self._looked_at = started
        self._work: Work | None = None

    @property
    def deadline(self) -> float:
        return min(self._worked_at + self._idle_seconds, self._started + self._longest)

    @property
    def next_look(self) -> float:
        return min(self._looked_at + self._idle_seconds / _LOOKS_IN_A_LIMIT, self.deadline)

    def look(self, now: float, work: Work) -> None:
        """The first look only sets the mark, so a quick test is never looked at."""
        if self._work is not None:
            seconds = now - self._looked_at
            computed = work.processor_seconds - self._work.processor_seconds
            moved = work.bytes_moved - self._work.bytes_moved
            has_computed = computed > _LEAST_SHARE_OF_A_CORE * seconds
            if has_computed or moved > _LEAST_BYTES_A_SECOND * seconds:
                self._worked_at = now
        self._work = work
        self._looked_at = now

    def why_over(self) -> str:
        """Complete the words "timed out after"."""
        if self.deadline == self._started + self._longest:
            return f"{self._longest:g} s, which is the most that is allowed if no limit is given"
        return f"{self._idle_seconds:g} s in which its processes did no work"
