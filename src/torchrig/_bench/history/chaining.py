"""A case's time over many commits, from each one's ratio over its baseline.

Each ratio was taken on one machine at one moment, so their product holds across machines.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from torchrig._bench.history.commits import Measured
from torchrig._bench.stats.estimates import Estimate, verdict
from torchrig._records.history import Mark


class _Change(NamedTuple):
    """The logarithm of a ratio, and half the width of its interval."""

    log: float = 0.0
    reach: float = 0.0

    def then(self, other: "_Change") -> "_Change":
        return _Change(self.log + other.log, math.hypot(self.reach, other.reach))

    def beyond(self, start: "_Change") -> "_Change":
        """Return what was added to `start`, without the error that this has from it."""
        return _Change(self.log - start.log, math.sqrt(abs(self.reach**2 - start.reach**2)))

    def undone(self) -> "_Change":
        return _Change(-self.log, self.reach)

    def estimate(self, offset: float = 0.0) -> Estimate:
        log = self.log + offset
        return Estimate.of_logs(log, log - self.reach, log + self.reach)


def is_paired(measured: Measured) -> bool:
    result = measured.result
    figures = result.ratio, result.ratio_low, result.ratio_high
    has_a_ratio = all(each is not None and 0 < each < math.inf for each in figures)
    return measured.baseline is not None and has_a_ratio and result.change is None


def _judged(measured: Measured) -> _Change:
    """An interval is stretched to 1 where the verdict is in doubt, so take its shorter half."""
    result = measured.result
    low, log, high = (
        math.log(each or 1) for each in (result.ratio_low, result.ratio, result.ratio_high)
    )
    return _Change(log, max(0, min(log - low, high - log)))


def _of_wall_time(measured: Measured) -> _Change:
    result = measured.result
    judged = _judged(measured)
    before = result.baseline and result.baseline.median_s
    if result.ratio_of == "device" and before and result.median_s:
        return judged._replace(log=math.log(result.median_s / before))
    return judged


def _by_its_own_verdict(measured: Measured) -> Mark:
    result = measured.result
    assert measured.baseline is not None
    assert result.ratio is not None
    mark = Mark(measured.position, measured.since(measured.baseline), work=result.work or None)
    is_beyond = abs(math.log(result.ratio)) > math.log1p(measured.margin)
    leans_with_work = is_beyond and result.work == ("more" if result.ratio > 1 else "less")
    if result.has_moved or leans_with_work:
        mark.ratio = result.ratio
        mark.is_inconclusive = not result.has_moved
        mark.is_of_device_time = result.ratio_of == "device"
    return mark


def _by_the_one_before(measured: Measured, previous: Measured, until_then: _Change) -> Mark:
    """Against one release, every commit after a step is slower, and only the first has stepped.

    `until_then` is the change from that release to the `previous` commit.
    """
    ratio = _of_wall_time(measured).then(until_then.undone()).estimate()
    has_moved = verdict(ratio, measured.margin) in ("slower", "faster")
    since = measured.since(previous.commit.hash)
    return Mark(measured.position, since, ratio.middle if has_moved else None)


class Chain:
    """Where nothing links a commit to the earlier ones, the time is taken to have stood still."""

    def __init__(self, timed: Sequence[Measured]) -> None:
        self.marks: list[Mark] = []
        self.unlinked: list[Measured] = []
        self._levels: dict[str, _Change] = {}
        """For each commit, the change since the first."""
        previous = None
        for measured in timed:
            self._add(measured, previous)
            previous = measured
        levels = [self._levels[each.commit.hash] for each in timed]
        # The usual machine gives the scale.
        offset = statistics.median(
            math.log(each.result.median_s or 1) - level.log
            for each, level in zip(timed, levels, strict=True)
        )
        self.times = [level.estimate(offset) for level in levels]

    def _add(self, measured: Measured, previous: Measured | None) -> None:
        level = _Change() if previous is None else self._levels[previous.commit.hash]
        baseline = measured.baseline if is_paired(measured) else None
        if previous is not None and baseline not in self._levels:
            self.unlinked.append(measured)
        if baseline is not None:
            is_known = baseline in self._levels
            start = self._levels.setdefault(baseline, level)
            if previous is not None and is_known and measured.reaches_back_past(previous):
                self.marks.append(_by_the_one_before(measured, previous, level.beyond(start)))
            else:
                self.marks.append(_by_its_own_verdict(measured))
            level = start.then(_of_wall_time(measured))
        self._levels[measured.commit.hash] = level
