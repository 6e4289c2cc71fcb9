"""Telling from one process's blocks whether a call is still getting quicker."""

import itertools
import statistics
from collections.abc import Sequence

History = Sequence[tuple[float, float]]
"""For each block: the seconds since the warm-up began, and the seconds of a call."""
_PARTS = 4
_FEWEST_IN_A_PART = 2
_STEADY_FALL = 0.01
_SUDDEN_FALL = 0.9
_WORTH_WAITING_FOR = 0.97
_SETTLED = 1.01


def _levels(history: History, parts: int) -> list[tuple[float, float]]:
    """Give the end of each of some equal stretches, and the time of its quicker blocks."""
    if len(history) < _PARTS * _FEWEST_IN_A_PART:
        return []
    stretches = itertools.groupby(
        history, lambda each: int(each[0] / history[-1][0] * parts - 1e-9)
    )
    groups = [list(group) for _, group in stretches]
    return [(each[-1][0], sorted(time for _, time in each)[len(each) // 4]) for each in groups]


def is_falling(history: History) -> bool:
    levels = [level for _, level in _levels(history, _PARTS)]
    if len(levels) < _PARTS:
        return False
    is_steady = all(a > b for a, b in itertools.pairwise(levels))
    is_sudden = levels[-1] < _SUDDEN_FALL * min(levels[:2])
    least = _STEADY_FALL * min(history[-1][0], 1)  # A short watch sees little of a slow fall.
    return is_sudden or (is_steady and levels[-1] < (1 - least) * levels[1])


def seconds_to_settle(history: History) -> float:
    """It is 0 for a call that was as quick from the start."""
    levels = _levels(history, _PARTS**2)
    if len(levels) < _PARTS:
        return 0.0
    final = statistics.median(level for _, level in levels[-_PARTS + 1 :])
    if final > _WORTH_WAITING_FOR * levels[0][1]:
        return 0.0
    return next(end for end, level in levels if level <= _SETTLED * final)
