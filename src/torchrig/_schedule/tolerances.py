"""Putting together what many comparisons, tests and seeds have used of a line's tolerance."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchrig._records.run import Tolerance

_ROOM_TO_SPARE = 2
_LARGEST_SHARE = 1e30  # JSON has no infinity.


class Share(NamedTuple):
    line: str
    used: float
    is_vacuous: bool | None
    rtol: float
    atol: float


def together(shares: Sequence[Share]) -> Share:
    """A line is vacuous only if each of its comparisons is."""
    judged = [each.is_vacuous for each in shares if each.is_vacuous is not None]
    worst = max(shares, key=lambda each: each.used)
    return worst._replace(is_vacuous=all(judged) if judged else None)


def round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = math.floor(math.log10(value)) if value else 0
    rounds = (float(f"{digit}e{power}") for digit in (1, 2, 5, 10))
    return value and next(each for each in rounds if each >= value * (1 - 1e-12))


def summarise(runs: Iterable[tuple[str, Share]], *, has_seeds: bool) -> list[Tolerance]:
    """Each share comes with its test's id. A line's figures are those of its worst test."""
    lines: dict[str, dict[str, list[Share]]] = defaultdict(lambda: defaultdict(list))
    for test, share in runs:
        lines[share.line][test].append(share)
    found = []
    for line, tests in lines.items():
        test = max(tests, key=lambda name: together(tests[name]).used)
        worst = together([share for each in tests.values() for share in each])
        used = min(worst.used, _LARGEST_SHARE)
        entry = Tolerance(line, used, bool(worst.is_vacuous), test, worst.rtol, worst.atol)
        if has_seeds:
            entry.median = min(statistics.median(each.used for each in tests[test]), _LARGEST_SHARE)
        if has_seeds and 0 < used < _LARGEST_SHARE:
            scale = _ROOM_TO_SPARE * used
            entry.enough_rtol, entry.enough_atol = (
                round_up(scale * worst.rtol),
                round_up(scale * worst.atol),
            )
        found.append(entry)
    return sorted(found, key=lambda each: (-each.used, each.line))
