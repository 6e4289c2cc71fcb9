"""Putting together what many comparisons, tests and seeds have used of a line's tolerance."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchrig._records.run import Tolerance
from torchrig._schedule.findings import Finding

_ROOM_TO_SPARE = 2
_LARGEST_SHARE = 1e30  # JSON has no infinity.


class Share(NamedTuple):
    """How much of its tolerance a line has used, where 1 is the limit."""

    line: str
    used: float
    is_vacuous: bool | None
    rtol: float
    atol: float


@dataclass(frozen=True)
class SharesUsed(Finding):
    """The shares of one attempt."""

    shares: list[Share]

    @classmethod
    def across_ranks(cls, by_rank: Mapping[int, "SharesUsed"], shown_rank: int) -> "SharesUsed":
        return cls([share for found in by_rank.values() for share in found.shares])


def together(shares: Sequence[Share]) -> Share:
    """A line is vacuous only if each of its comparisons is."""
    judged = [each.is_vacuous for each in shares if each.is_vacuous is not None]
    worst = max(shares, key=lambda each: each.used)
    return worst._replace(is_vacuous=all(judged) if judged else None)


def round_up(value: float) -> float:
    """Return the least of 1, 2 or 5 times a power of ten that is not below `value`."""
    if not value:
        return value
    power = math.floor(math.log10(value))
    candidates = [float(f"{digit}e{power}") for digit in (1, 2, 5, 10)]
    return next(each for each in candidates if each >= value * (1 - 1e-12))


def _of_line(line: str, by_test: Mapping[str, list[Share]], *, has_seeds: bool) -> Tolerance:
    """Return a line's figures, which are those of its worst test."""
    worst_test = max(by_test, key=lambda test_id: together(by_test[test_id]).used)
    worst = together([share for shares in by_test.values() for share in shares])
    used = min(worst.used, _LARGEST_SHARE)
    entry = Tolerance(line, used, bool(worst.is_vacuous), worst_test, worst.rtol, worst.atol)
    if not has_seeds:
        return entry
    median = statistics.median(share.used for share in by_test[worst_test])
    entry.median = min(median, _LARGEST_SHARE)
    if 0 < used < _LARGEST_SHARE:
        scale = _ROOM_TO_SPARE * used
        entry.enough_rtol = round_up(scale * worst.rtol)
        entry.enough_atol = round_up(scale * worst.atol)
    return entry


def summarise(runs: Iterable[tuple[str, Share]], *, has_seeds: bool) -> list[Tolerance]:
    """Return an entry for each line, the closest to failing first. A share comes with its test."""
    by_line: dict[str, dict[str, list[Share]]] = defaultdict(lambda: defaultdict(list))
    for test_id, share in runs:
        by_line[share.line][test_id].append(share)
    entries = [_of_line(line, by_test, has_seeds=has_seeds) for line, by_test in by_line.items()]
    return sorted(entries, key=lambda each: (-each.used, each.line))
